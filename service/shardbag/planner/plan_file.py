"""Reads a saved plan: the JSON of `shardbag plan --json`, perhaps edited since."""

import reprlib
from pathlib import Path
from typing import Any, TypeVar

from shardbag.base import strict_json
from shardbag.base.errors import InvalidModel, error_prefix
from shardbag.model.plan import Piece, Plan
from shardbag.model.schema import Schema

T = TypeVar("T")

# Far above any plan, and low enough that a checkpoint given by mistake is not read.
MAX_BYTES = 256 * 2**20
_KINDS = {int: "a whole number", str: "text", list: "a list"}


def read_plan(path: str | Path, schema: Schema) -> Plan:
    """Only the pieces count. The id, bytes and shares follow from them, and are ignored."""
    with error_prefix(f"plan {path}:"):
        plan = _plan(_document(Path(path)))
        plan.check(schema)
    return plan


def _document(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InvalidModel("it is too large to be a plan")
        return strict_json.loads(path.read_bytes())
    except strict_json.RepeatedKey as error:
        raise InvalidModel(str(error)) from None
    except OSError as error:
        raise InvalidModel(f"cannot read it: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidModel(
            f"it is not JSON ({error}); save one with `shardbag plan --json`"
        ) from None


def _plan(document: Any) -> Plan:
    num_shards = _field(document, "num_shards", int, "the file")
    shards = _field(document, "shards", list, "the file")
    if len(shards) != num_shards:
        raise InvalidModel(f"num_shards is {num_shards}, but 'shards' lists {len(shards)}")
    pieces = []
    for shard, entry in enumerate(shards):
        held = _field(entry, "pieces", list, f"shard {shard}")
        if (stated := entry.get("shard", shard)) != shard:
            raise InvalidModel(
                f"shard {reprlib.repr(stated)} is listed in place {shard}; "
                "list the shards in order, from 0"
            )
        for number, piece in enumerate(held):
            where = f"piece {number} of shard {shard}"
            table = _field(piece, "table", str, where)
            start, stop = _field(piece, "start", int, where), _field(piece, "stop", int, where)
            pieces.append(Piece(table, start, stop, shard))
    return Plan(num_shards, tuple(pieces))


# Not pydantic, whose import would add about 15% (0.1 s) to the start-up of every command.
def _field(entry: Any, key: str, kind: type[T], where: str) -> T:
    if not isinstance(entry, dict) or key not in entry:
        raise InvalidModel(f"{where} must be an object with the key {key!r}")
    value = entry[key]
    if not isinstance(value, kind) or isinstance(value, bool):
        raise InvalidModel(f"{key!r} of {where} is {reprlib.repr(value)}, not {_KINDS[kind]}")
    return value
