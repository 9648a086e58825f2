"""The checksummed JSON of manifests and activation records, and checks of its fields."""

import hashlib
import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from shardbag.base.errors import InvalidModel

FORMAT = 1
# Numbers travel as int64. Bounding them also bounds the arithmetic that is done on them.
_INT64 = range(-(2**63), 2**63)

Kind = type | tuple[type, ...]


def signed(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields | {"checksum": checksum(fields)}, indent=1).encode() + b"\n"


def checksum(fields: Mapping[str, Any]) -> str:
    """Covers the content, unknown fields included, but not spacing or the order of keys."""
    content = {key: value for key, value in fields.items() if key != "checksum"}
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def decode_signed(text: bytes, understood: Collection[str]) -> dict[str, Any]:
    """Refuse what is damaged or not understood. The caller adds the file's name to the error."""
    try:
        fields: dict[str, Any] = json.loads(text)
        expected = checksum(fields) if isinstance(fields, dict) else None
    except (ValueError, RecursionError) as error:
        raise InvalidModel(f"it is damaged: not valid JSON ({error})") from None
    # Before the checksum, which a later format may compute in another way.
    if (found := field_of(fields, "format", int)) != FORMAT:
        raise InvalidModel(
            f"it has format {found}, and this release reads format {FORMAT}; upgrade shardbag"
        )
    if unknown := [need for need in items_of(fields, "requires", str) if need not in understood]:
        raise InvalidModel(
            f"it requires {', '.join(map(repr, unknown)):.400}, which this release does not know; "
            "upgrade shardbag"
        )
    if fields.get("checksum") != expected:
        raise InvalidModel("it is damaged or was edited: its checksum does not match its content")
    return fields


# Not pydantic, which every command would then import: that measured 15% on top of a command's
# start-up (0.1 s), to save about 1 ms on a manifest of 26 tables.
def field_of(fields: Any, key: str, kind: Kind) -> Any:
    if not isinstance(fields, dict) or key not in fields or not _is_valid(fields[key], kind):
        raise invalid_field(key)
    return fields[key]


def items_of(fields: Any, key: str, kind: Kind) -> tuple[Any, ...]:
    items = tuple(field_of(fields, key, list))
    if not all(_is_valid(item, kind) for item in items):
        raise invalid_field(key)
    return items


def lists_of(fields: Any, key: str, kind: Kind) -> tuple[tuple[Any, ...], ...]:
    return tuple(items_of({key: items}, key, kind) for items in items_of(fields, key, list))


def invalid_field(key: str) -> InvalidModel:
    return InvalidModel(f"it is damaged, or not shardbag's: it has no valid {key!r}")


def is_text(value: str) -> bool:
    """JSON can spell half of a surrogate pair, which UTF-8, and so protobuf, cannot."""
    return value.isascii() or value.encode(errors="replace").decode() == value


def _is_valid(value: Any, kind: Kind) -> bool:
    found = type(value)  # Exactly, as Python takes True for an int.
    if found is not kind and not (isinstance(kind, tuple) and found in kind):
        return False
    if found is int:
        return value in _INT64
    if found is str:
        return is_text(value)
    return found is not float or math.isfinite(value)
