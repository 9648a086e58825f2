"""From `publish`'s arrays and options to the tables that they describe."""

import operator
from collections.abc import Mapping
from numbers import Real
from typing import Any

from shardbag.base.errors import InvalidModel
from shardbag.model.cost import MAX_IDS_PER_BAG
from shardbag.model.id_policy import PLAIN_POLICIES
from shardbag.model.keyed import Keyed
from shardbag.model.schema import Table
from shardbag.store.arrays.given import GivenKeys, given_rows

_KEYED_OPTIONS = ("unknown", "default_row", "expected_keys", "key_type")


def tables_for(
    rows: Mapping[str, Any], keys: Mapping[str, GivenKeys], options: Mapping[str, Any]
) -> tuple[Table, ...]:
    chosen: dict[str, dict[str, Any]] = {name: {} for name in rows}
    for option, given in options.items():
        names = list(keys if option in _KEYED_OPTIONS else rows)
        if option == "ids" and not isinstance(given, Mapping):
            names = [name for name in rows if (name in keys) == (given == "keyed")]
        if option == "default_row" and not isinstance(given, Mapping):
            names = [name for name in keys if chosen[name].get("unknown") == "default"] or names
        for name, value in _by_table(option, given, names).items():
            chosen[name][option] = value
    return tuple(_table(name, rows[name], keys.get(name), chosen[name]) for name in rows)


def _by_table(option: str, given: Any, names: list[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        if given is not None and not names and option in (*_KEYED_OPTIONS, "ids"):
            raise InvalidModel(
                f"{option}={given!r:.80} applies to none of the tables; a table is keyed if it is "
                "given as a pair of (keys, rows)"
            )
        given = dict.fromkeys(names, given)
    known = set(names)
    for name in given:
        if name not in known:
            raise InvalidModel(f"{option} names table {name!r}, but applies only to {names}")
    return {name: value for name, value in given.items() if value is not None}


def _table(name: str, rows: Any, keys: GivenKeys | None, chosen: dict[str, Any]) -> Table:
    if not isinstance(name, str):
        raise InvalidModel(f"a table's name is a string, not {name!r:.80}")
    if "pooling" not in chosen:
        raise InvalidModel(f"table {name!r}: say how it is pooled: pooling='sum', 'mean' or 'none'")
    for option, value in chosen.items():
        if expected := _fault(option, value, is_keyed=keys is not None):
            raise InvalidModel(f"table {name!r}: {option} must be {expected}, not {value!r:.80}")
    count, dim = map(int, rows.shape)
    keyed = None if keys is None else _keyed(name, count, keys, chosen)
    is_half = str(rows.dtype).removeprefix("torch.") == "float16"
    return Table(
        name,
        int(chosen.get("expected_keys", max(count, 1))) if keyed else count,
        dim,
        feature_names=tuple(chosen.get("feature_names", [name])),
        pooling=chosen["pooling"],
        is_weighted=chosen.get("is_weighted", False),
        dtype=chosen.get("dtype", "fp16" if is_half else "fp32"),
        sharding=chosen.get("sharding", "auto"),
        ids_per_bag=float(chosen.get("ids_per_bag", 1)),
        ids="keyed" if keyed else chosen.get("ids", "exact"),
        keyed=keyed,
    )


def _keyed(name: str, count: int, keys: GivenKeys, chosen: dict[str, Any]) -> Keyed:
    if len(keys.values) != count:
        raise InvalidModel(f"table {name!r} has {len(keys.values)} keys, but {count} rows")
    keys.check_type(key_type := chosen.get("key_type", keys.key_type))
    default_rows = []
    if "default_row" in chosen:
        if (row := given_rows(name, chosen["default_row"])).ndim != 1:
            raise InvalidModel(f"table {name!r}: default_row is one row, not of shape {row.shape}")
        default_rows.append(tuple(row.astype(float).tolist()))
    unknown, is_size_stated = chosen.get("unknown", "error"), "expected_keys" in chosen
    return Keyed(key_type, unknown, tuple(default_rows), is_size_stated=is_size_stated)


def _fault(option: str, value: Any, is_keyed: bool) -> str | None:
    """What the option should have been. `Table` checks those that have a few fixed choices."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    match option:
        case "feature_names":
            is_list = isinstance(value, list | tuple) and all(isinstance(n, str) for n in value)
            return None if is_list else "a list of names"
        case "is_weighted":
            return None if isinstance(value, bool) else "True or False"
        case "ids_per_bag":
            is_valid = is_number and 0 < value <= MAX_IDS_PER_BAG
            return None if is_valid else f"a number above 0, up to {MAX_IDS_PER_BAG}"
        case "expected_keys":
            is_whole = is_number and hasattr(value, "__index__")
            return None if is_whole and 0 < operator.index(value) < 2**63 else "a count above 0"
        case "ids":
            choices = ["keyed"] if is_keyed else PLAIN_POLICIES
            return None if value in choices else " or ".join(map(repr, choices))
    return None
