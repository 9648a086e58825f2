"""Which outputs a request asks for, and whether its keys fit the model."""

from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

from shardbag.base.errors import InvalidRequest
from shardbag.base.names import first_repeated
from shardbag.model.plan import Plan, TablePlan
from shardbag.model.schema import Schema, Table
from shardbag.request.request import Signature


class SelectedOutput(NamedTuple):
    """An output that a request asks for. Its bags are those of key `key` in part `part`."""

    name: str
    feature: str
    table: Table
    table_plan: TablePlan
    part: int
    key: int

    @property
    def position_weights(self) -> tuple[float, ...]:
        return self.table.position_weights_of(self.feature)


def select_outputs(schema: Schema, plan: Plan, signature: Signature) -> list[SelectedOutput]:
    """The outputs of the request's keys, from the tables that it allows, in model order."""
    wanted = _wanted_tables(schema, signature.options.tables)
    if (twice := first_repeated(key for keys in signature.keys for key in keys)) is not None:
        raise InvalidRequest(f"feature {twice!r} is given twice")
    places = {}
    for part, keys in enumerate(signature.keys):
        for position, key in enumerate(keys):
            _check_key(schema, key, signature.weighted[part], wanted)
            places[key] = part, position
    outputs = [
        SelectedOutput(o.name, o.feature, o.table, plan.tables[o.table.name], *places[o.feature])
        for o in schema.outputs
        if o.feature in places and o.table.name in wanted
    ]
    return list(map(_as_sequence, outputs)) if signature.options.unpooled else outputs


def _as_sequence(output: SelectedOutput) -> SelectedOutput:
    table = replace(output.table, pooling="none", is_weighted=False, position_weights=())
    return output._replace(table=table)


def _wanted_tables(schema: Schema, names: tuple[str, ...] | None) -> set[str]:
    for name in names or ():
        if name not in schema.by_name:
            raise InvalidRequest(_unknown("table", name, list(schema.by_name)))
    return set(schema.by_name if names is None else names)


def _check_key(schema: Schema, key: str, has_weights: bool | None, wanted: set[str]) -> None:
    if key not in schema.tables_of:
        raise InvalidRequest(_unknown("feature", key, list(schema.tables_of)))
    if has_weights and not schema.takes_weights(key):
        raise InvalidRequest(f"feature {key!r} has weights, but none of its tables is weighted")
    for table in schema.tables_of[key]:
        if table.is_weighted and table.name in wanted and has_weights is False:
            raise InvalidRequest(
                f"feature {key!r} has no weights, but its table {table.name!r} is weighted"
            )


def _unknown(kind: str, name: str, known: list[str]) -> str:
    start = f"unknown {kind} {name[:200]!r}; "
    if len(known) <= 10:
        return start + (
            f"the model has {', '.join(map(repr, known))}" if known else "there are none"
        )
    if close := get_close_matches(name[:200], known, n=1):
        return start + f"did you mean {close[0]!r}?"
    return start + f"the model has {len(known)}, such as {known[0]!r}"
