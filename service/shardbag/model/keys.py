"""The keys of keyed tables: a string's key, and the mix that spreads keys evenly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import Integers
from shardbag.base.numbers import as_strings

MixedKeys = NDArray[np.uint64]

# A piece of a keyed table is a range of the top bits of the mix.
RANGE_BITS = 32
KEY_RANGE = 2**RANGE_BITS
KEY_BYTES = 8

# splitmix64's finalizer.
_FIRST_FACTOR, _SECOND_FACTOR = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def hash_strings(strings: Sequence[str]) -> NDArray[np.int64]:
    """The keys of these strings, for tensors: XXH3-64, seed 0, of their UTF-8 bytes."""
    if isinstance(strings, str):
        raise InvalidRequest(f"give a list of strings, not the string {strings!r:.80}")
    strings = as_strings(strings) or strings
    try:
        hashes = map(xxh3_64_intdigest, map(str.encode, strings))
        return np.fromiter(hashes, np.uint64, len(strings)).view(np.int64)
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{error.object!r:.80} is not valid text") from None
    except TypeError:
        other = next((item for item in strings if not isinstance(item, str)), strings)
        raise InvalidRequest(f"{other!r:.80} is not a string, as the other keys are") from None


def mix(keys: Integers) -> MixedKeys:
    """No two keys have one mix, and keys that are alike have mixes that are not."""
    mixed = keys.astype(np.int64).view(np.uint64)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(_FIRST_FACTOR)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(_SECOND_FACTOR)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def unmix(mixed: MixedKeys) -> NDArray[np.int64]:
    keys = _unshift(mixed, 31) * np.uint64(pow(_SECOND_FACTOR, -1, 2**64))
    keys = _unshift(keys, 27) * np.uint64(pow(_FIRST_FACTOR, -1, 2**64))
    return _unshift(keys, 30).view(np.int64)


def _unshift(values: MixedKeys, bits: int) -> MixedKeys:
    """Undoes `values ^= values >> bits`, for at least 22 bits."""
    undone: MixedKeys = values ^ (values >> np.uint64(bits)) ^ (values >> np.uint64(2 * bits))
    return undone


def key_span(keys: MixedKeys, start: int, stop: int) -> slice:
    """Where the keys of a piece's range lie among these sorted ones."""
    first, last = (
        len(keys) if edge == KEY_RANGE else int(keys.searchsorted(np.uint64(edge << RANGE_BITS)))
        for edge in (start, stop)
    )
    return slice(first, last)


def show_key(key: int, is_hash: bool) -> str:
    """For a message. A negative key may have been written as an unsigned one."""
    if is_hash:
        return f"with hash {key % 2**64:#018x}"
    return str(key) if key >= 0 else f"{key} (unsigned, {key % 2**64})"


def directory_bits(count: int) -> int:
    """A directory has a bucket for each value of this many top bits: one for 4 to 8 keys."""
    return max(count.bit_length() - 3, 0)


def buckets_of(keys: MixedKeys, bits: int) -> NDArray[np.int64]:
    # In two steps, since a shift by all 64 bits is not defined.
    return (keys >> np.uint64(1) >> np.uint64(63 - bits)).view(np.int64)


class KeyIndex(NamedTuple):
    """Finds the rows of mixed keys. `keys.c` reads the fields by position."""

    keys: MixedKeys
    """In rising order."""
    directory: NDArray[np.int64]
    """Where each bucket starts among all the table's keys, and where the last one ends."""
    first: int = 0
    """How many of the table's keys come before `keys`."""
    rows: NDArray[np.int32] | None = None
    """The row of each key, if that is not its position in `keys`."""

    @classmethod
    def of(cls, keys: MixedKeys, rows: NDArray[np.int32] | None = None) -> "KeyIndex":
        bits = directory_bits(len(keys))
        directory = np.zeros(2**bits + 1, np.int64)
        np.cumsum(np.bincount(buckets_of(keys, bits), minlength=2**bits), out=directory[1:])
        return cls(keys, directory, 0, rows)
