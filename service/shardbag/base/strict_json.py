"""JSON in which a repeated key is an error, since Python would keep the last without a word."""

import json
from typing import Any

from shardbag.base.names import first_repeated


class RepeatedKey(ValueError):
    """One JSON object has the same key twice. The message names the key."""


def loads(text: bytes | bytearray) -> Any:
    return json.loads(text, object_pairs_hook=without_repeats)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise RepeatedKey(f"{first_repeated(key for key, _ in pairs)!r:.200} is given twice")
    return entries
