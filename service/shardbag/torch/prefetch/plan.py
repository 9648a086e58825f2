"""The operations that led from a model's arguments to its ids, in an order to repeat them in."""

import pkgutil
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

ARGUMENTS, MODEL = 0, 1
"""The first two steps, whose results are given."""

LOOKUP, ROWS = "lookup", "rows"
"""In place of a function's name: the call of a remote module, and its result."""


class StepResult:
    """Stands, among a step's arguments, for the result of an earlier step."""

    def __init__(self, step: int) -> None:
        self.step = step


class Step(NamedTuple):
    """One recorded call. Functions are kept by name, since many of torch's cannot be pickled."""

    function: str | None
    """None if it cannot be repeated, as when it draws random numbers."""
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    needs: frozenset[int]
    """The steps that gave its arguments, or that changed those in place."""
    writes: bool = False
    is_borrowed: bool = False
    """Its result belongs to the caller or to the model, so it must never be changed."""


class PrefetchPlan(NamedTuple):
    """The steps to run before each fetch, by number. A stage needs the rows of the one before."""

    stages: list[dict[int, Step]]
    copies_borrowed: bool


def make_plan(steps: Sequence[Step], has_hidden_writes: bool) -> PrefetchPlan:
    plan = _in_stages(steps, has_hidden_writes)
    if plan.copies_borrowed:
        return plan
    return _in_stages(_without_repeats(steps), False, len(plan.stages))


def _in_stages(
    steps: Sequence[Step], has_hidden_writes: bool, count: int | None = None
) -> PrefetchPlan:
    stage_of: dict[int, int] = {ARGUMENTS: 0, MODEL: 0}
    for number, step in enumerate(steps):
        if step.function is not None and step.needs <= stage_of.keys():
            latest = max((stage_of[each] for each in step.needs), default=0)
            stage_of[number] = latest + (step.function == ROWS)
    lookups = [number for number in stage_of if steps[number].function == LOOKUP]
    # A last lookup on its own takes one call anyway, so the work before it is not done twice.
    stages = [stage_of[number] for number in lookups]
    if count is None:
        count = max((stage + 1 for stage in stages if stages.count(stage) > 1), default=0)

    needed = {number for number in lookups if stage_of[number] < count}
    for number in reversed(stage_of):
        if number in needed:
            needed |= steps[number].needs
    kept = sorted(needed - {ARGUMENTS, MODEL})
    return PrefetchPlan(
        [{n: steps[n] for n in kept if stage_of[n] == stage} for stage in range(count)],
        has_hidden_writes or any(steps[number].writes for number in kept),
    )


def _without_repeats(steps: Sequence[Step]) -> list[Step]:
    """Later steps use the first of several equal ones. Many models look each field up twice."""
    first_of: dict[str, int] = {}
    same_as = {ARGUMENTS: ARGUMENTS, MODEL: MODEL}
    merged = list(steps[:2])

    def redirect(value: Any) -> Any:
        return StepResult(same_as[value.step]) if isinstance(value, StepResult) else value

    def describe(value: Any) -> Any:
        if isinstance(value, StepResult):
            return ("step", value.step)
        return value if isinstance(value, int | float | str | None) else ("object", id(value))

    for number, step in list(enumerate(steps))[2:]:
        arguments, options = map_nested(redirect, (step.arguments, step.options))
        needs = frozenset(same_as[each] for each in step.needs)
        call = repr((step.function, map_nested(describe, (arguments, options)), sorted(needs)))
        is_pure = step.function is not None and not step.writes
        same_as[number] = first_of.setdefault(call, number) if is_pure else number
        function = step.function if same_as[number] == number else None
        merged.append(Step(function, arguments, options, needs, step.writes, step.is_borrowed))
    return merged


@cache
def function_named(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = pkgutil.resolve_name(name)
    return function


def map_nested(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to all that is in tuples, lists, dicts and slices."""
    if isinstance(value, tuple):
        return tuple([map_nested(change, each) for each in value])
    if isinstance(value, list):
        return [map_nested(change, each) for each in value]
    if isinstance(value, dict):
        return {key: map_nested(change, each) for key, each in value.items()}
    if isinstance(value, slice):
        return slice(*map_nested(change, (value.start, value.stop, value.step)))
    return change(value)
