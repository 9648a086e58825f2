"""Turns a model's arguments into the inputs of its dense half, with one call for each stage."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardbag.base.errors import InvalidModel
from shardbag.torch.remote.joining import send_together
from shardbag.torch.splitting.flat_model import ExampleRun
from shardbag.torch.splitting.graphs import TracedModel
from shardbag.torch.splitting.refusals import check_ids
from shardbag.torch.splitting.sizes import InputSizes


class _Stage(NamedTuple):
    """Some calls, and the graph that gives their ids from these flat inputs."""

    calls: list[int]
    graph: nn.Module
    inputs: list[int]


class LookupHalf:
    """Runs only the operations that lead to ids, and checks every size that the graphs rely on."""

    def __init__(
        self, run: ExampleRun, traced: TracedModel, sizes: InputSizes, wanted: Sequence[int]
    ) -> None:
        self._run, self._sizes, self._wanted = run, sizes, wanted
        self.factors = {n: factors for n in wanted if (factors := sizes.factors_of(n))}
        places = iter(range(len(run.arguments), len(traced.inputs)))
        self._places = [[next(places) for _ in call.tensors_of(call.result)] for call in run.calls]
        self.stage_of = self._find_stages(traced)
        self._stages = [self._stage(traced, n + 1) for n in range(max(self.stage_of))]
        used = {*wanted, *(place for stage in self._stages for place in stage.inputs)}
        self.arguments = {
            place: tensor
            for place, tensor in enumerate(run.layout.tensors)
            if place in used or run.layout.was_read(tensor)
        }

    def _ids_of(self, call: int) -> list[int]:
        return [place for place in self._run.call_inputs[call].places if place is not None]

    def _find_stages(self, traced: TracedModel) -> list[int]:
        stages: list[int] = []
        stage_of_input = dict.fromkeys(range(len(self._run.arguments)), 0)
        for number, call in enumerate(self._run.calls):
            inputs = traced.subgraph(traced.ids[place] for place in self._ids_of(number)).inputs
            if not stage_of_input.keys() >= set(inputs):
                raise InvalidModel(
                    f"the number of ids for {call.module.path!r} depends on a tensor's values in a "
                    "way that cannot be worked out before its rows are fetched"
                )
            stages.append(1 + max((stage_of_input[place] for place in inputs), default=0))
            stage_of_input |= dict.fromkeys(self._places[number], stages[-1])
        return stages

    def _stage(self, traced: TracedModel, stage: int) -> _Stage:
        calls = [call for call, own in enumerate(self.stage_of) if own == stage]
        ids = {place: traced.ids[place] for call in calls for place in self._ids_of(call)}
        part = traced.subgraph(ids.values())
        check_ids(traced, part)
        names = [f"input{place}" for place in part.inputs]
        graph = traced.as_module(part, names, lambda copy: {n: copy(ids[n]) for n in ids})
        return _Stage(calls, graph, part.inputs)

    def __call__(self, arguments: tuple[Any, ...]) -> tuple[Tensor, ...]:
        run, fit = self._run, self._sizes.fit
        leaves, known = run.layout.check(arguments), dict[Any, int]()
        tensors = {
            place: fit(place, run.layout.tensor_in(leaves, tensor), known, tensor.part == "lengths")
            for place, tensor in self.arguments.items()
        }
        self._sizes.check_conditions(known)
        for stage in self._stages:
            with torch.no_grad():
                ids = stage.graph(*[tensors[place] for place in stage.inputs])
            lookups = {
                call: run.calls[call].module.prepare(*run.call_inputs[call].build(ids, leaves))
                for call in stage.calls
            }
            sent = {n: (each.module, each.batch) for n, each in lookups.items() if each.batch}
            replies = dict(zip(sent, send_together(list(sent.values())), strict=True))
            for call, lookup in lookups.items():
                result = lookup.build(*replies[call]()) if call in replies else lookup.build()
                results = run.calls[call].tensors_of(result).items()
                for place, (part, tensor) in zip(self._places[call], results, strict=True):
                    tensors[place] = fit(place, tensor, known, part.kind == "sequence_lengths")
            self._sizes.check_conditions(known)
        for place, factors in self.factors.items():
            tensors[place] = torch.unflatten(tensors[place], 0, [known[each] for each in factors])
        return tuple(tensors[place] for place in self._wanted)
