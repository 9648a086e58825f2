"""Repeats a plan's steps before a forward pass, and answers its modules from what they fetch."""

import copy
import inspect
import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import update_wrapper
from typing import Any

import torch
from torch import nn

from shardbag.base.errors import InvalidModel
from shardbag.base.jagged import Integers
from shardbag.request.batch import JaggedBatch
from shardbag.torch.example import copy_of, trial_run
from shardbag.torch.prefetch.plan import (
    ARGUMENTS,
    LOOKUP,
    MODEL,
    ROWS,
    PrefetchPlan,
    Step,
    StepResult,
    function_named,
    make_plan,
    map_nested,
)
from shardbag.torch.prefetch.recorder import Recorder
from shardbag.torch.remote.joining import send_together
from shardbag.torch.remote.module import ModuleLookup, Remote, Reply, intercepting, interceptor
from shardbag.torch.remote.service import one_version
from shardbag.torch.remote.tracing import leave_graph

log = logging.getLogger("shardbag.torch")


def prefetch_like(model: nn.Module, example: tuple[Any, ...]) -> None:
    """Run an attached model once, and have its later passes fetch ahead what this one asked for."""
    if isinstance(model, Remote):  # It makes one call anyway.
        return
    forward = model.forward
    if not isinstance(forward, _PrefetchingForward):
        forward = _PrefetchingForward(model, forward)
    previous, model.forward = model.forward, forward.record
    try:
        with trial_run(model) as changed_buffers:
            model(*copy_of(example))
    except Exception as error:
        model.forward = previous
        raise InvalidModel(
            "the model is attached, but it fails on the example, so nothing is fetched ahead "
            f"({type(error).__name__}: {error})"
        ) from error
    forward.finish_plan(bool(changed_buffers))
    model.forward = forward


class _PrefetchingForward:
    """Takes the place of a model's `forward`, so it sees the arguments after any pre-hooks."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        update_wrapper(self, forward)
        self._model, self._forward = model, forward
        self._plan = PrefetchPlan([], False)
        self._steps: list[Step] = []

    def record(self, *arguments: Any, **options: Any) -> Any:
        recorder = Recorder(self._model, arguments)
        with recorder, intercepting(recorder.start_lookup):
            result = self._forward(*arguments, **options)
        self._steps = recorder.steps
        recorder.close()
        return result

    def finish_plan(self, has_changed_buffers: bool) -> None:
        # Batch norm changes its buffers, though its operator does not say so.
        self._plan, self._steps = make_plan(self._steps, has_changed_buffers), []

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        leave_graph("")
        if not self._plan.stages or interceptor.get() is not None:
            return self._forward(*arguments, **options)
        with one_version(), intercepting(self._fetch_ahead(arguments, options)):
            return self._forward(*arguments, **options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fetch_ahead(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if options:
            # By position, as in the example. A wrong call fails in `forward`, as it would anyway.
            with suppress(TypeError):
                arguments = inspect.signature(self._forward).bind(*arguments, **options).args
        guesses = _Guesses(self._model, arguments, self._plan.copies_borrowed)
        with torch.no_grad():
            for stage in self._plan.stages:
                guesses.fetch(stage)
        return guesses.start_lookup


class _Guesses:
    """The rows fetched for one pass. They are given only to a call with the very same ids."""

    def __init__(self, model: nn.Module, arguments: tuple[Any, ...], copies_borrowed: bool) -> None:
        self._results: dict[int, Any] = {ARGUMENTS: arguments, MODEL: model}
        self._copies_borrowed = copies_borrowed
        self._identities: dict[int, Hashable] = {}
        self._replies: dict[Hashable, Callable[[], Reply]] = {}

    def fetch(self, stage: dict[int, Step]) -> None:
        wanted: dict[Hashable, tuple[Remote, JaggedBatch]] = {}
        for number, step in stage.items():
            # Without one of the steps that it needs, it is left out too.
            if not step.needs <= self._results.keys():
                continue
            try:
                self._results[number] = result = self._run(step)
            except Exception as error:
                log.debug("cannot work out some ids ahead: %s gives %r", step.function, error)
                continue
            if step.function == LOOKUP and result.batch is not None:
                identity = _identity(result)
                is_new = identity not in wanted and identity not in self._replies
                if is_new and _is_worth_sending(result.module, result.batch.values):
                    # The ids may be a view of a tensor that changes before its module is called.
                    wanted[identity] = result.module, _snapshot(result.batch)
                self._identities[number] = identity
        self._replies.update(zip(wanted, send_together(list(wanted.values())), strict=True))

    def _run(self, step: Step) -> Any:
        arguments = [
            self._results[each.step]
            if type(each) is StepResult
            else map_nested(self._resolve, each)
            for each in step.arguments
        ]
        if step.function == LOOKUP:
            return arguments[0].prepare(*arguments[1:])
        if step.function == ROWS:
            return arguments[0].build(*self._replies[self._identities[step.arguments[0].step]]())
        options = step.options and map_nested(self._resolve, step.options)
        result = function_named(step.function)(*arguments, **options)
        if step.is_borrowed and self._copies_borrowed:
            return copy_of((result,))[0]
        return result

    def _resolve(self, value: Any) -> Any:
        return self._results[value.step] if type(value) is StepResult else value

    def start_lookup(self, module: Remote, inputs: tuple[Any, ...]) -> Callable[[], Any]:
        module.check_not_traced(inputs)
        lookup = module.prepare(*inputs)
        if lookup.batch is not None and (reply := self._replies.get(_identity(lookup))):
            return lambda: lookup.build(*reply())
        log.debug(
            "the ids of %r were not fetched ahead, so it makes a call of its own", module.path
        )
        return lookup.start()


def _is_worth_sending(module: Remote, ids: Integers) -> bool:
    """An id outside its table, in a branch that is not taken, would fail the whole request."""
    tables = module.bound.tables
    if not len(ids) or any(table.id_policy.takes_any_id for table in tables):
        return True
    highest = ids.view(f"u{ids.itemsize}").max()  # Unsigned, so a negative id is the highest.
    return bool(highest < max(table.num_embeddings for table in tables))


def _snapshot(batch: JaggedBatch) -> JaggedBatch:
    weights = None if batch.weights is None else batch.weights.copy()
    twin = JaggedBatch._unchecked(
        batch.keys, batch.values.copy(), batch.lengths.copy(), weights, batch.batch_size
    )
    twin.batch_size_per_key = batch.batch_size_per_key
    twin.inverse_indices = batch.inverse_indices and copy.deepcopy(batch.inverse_indices)
    return twin


def _identity(lookup: ModuleLookup) -> Hashable:
    """All that a lookup's rows depend on."""
    batch = lookup.batch
    assert batch is not None
    ids = _contents(batch.values), _contents(batch.lengths)
    weights = None if batch.weights is None else batch.weights.tobytes()
    inverse = batch.inverse_indices and map(_contents, batch.inverse_indices.values())
    return lookup.module, batch.keys, batch.batch_size_per_key, ids, weights, *(inverse or ())


def _contents(numbers: Integers) -> tuple[int, bytes]:
    return numbers.itemsize, numbers.tobytes()
