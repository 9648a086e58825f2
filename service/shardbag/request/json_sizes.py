"""Measures a JSON lookup without parsing it, since its Python objects take far more memory."""

import numpy as np

from shardbag.request.request import Limits

_CHUNK_BYTES = 2**20
# Of a Python list with its place in another, and of a number with its place in a list and an array.
_BYTES_PER_LIST, _BYTES_PER_ITEM = 100, 60
# A feature may be named in features, weights and inverse_indices. Then there are the other fields.
_NAMES_PER_KEY, _OTHER_NAMES = 3, 16


def parsed_bytes(text: bytes | bytearray, limits: Limits) -> int:
    """About the memory that parsing takes. Refuses a text that is certainly past a limit.

    It counts punctuation outside strings. After a feature's colon, the first bracket opens its
    list of bags, and each further one opens a bag.
    """
    has_weights = b'"weights"' in text
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    characters, in_string = np.frombuffer(text, np.uint8), np.False_
    brackets, commas = [0], [0]  # After each colon.
    for start in range(0, len(text), _CHUNK_BYTES):
        chunk = characters[start : start + _CHUNK_BYTES]
        is_quoted = np.logical_xor.accumulate(chunk == ord('"')) ^ in_string
        chunk, in_string = chunk[~is_quoted], is_quoted[-1]
        colons = np.flatnonzero(chunk == ord(":"))
        keys = (len(brackets) + len(colons) - _OTHER_NAMES) // _NAMES_PER_KEY
        limits.check_sizes(0, keys, 0)
        for counts, mark in ((brackets, "["), (commas, ",")):
            marks = np.flatnonzero(chunk == ord(mark))
            first, *others = np.diff([0, *marks.searchsorted(colons), len(marks)]).tolist()
            counts[-1] += first
            counts += others
    in_bags = sum(max(c - b, 0) for b, c in zip(brackets, commas, strict=True) if b > 1)
    limits.check_sizes(max(brackets) - 1, 0, in_bags // (1 + has_weights))
    return _BYTES_PER_LIST * sum(brackets) + _BYTES_PER_ITEM * sum(commas)
