"""What a writer must give for a keyed table, and the directory that follows from its keys."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.model.keys import MixedKeys, buckets_of, directory_bits


class SortedRows(Protocol):
    """All of a keyed table, in the order of its mixed keys, as chunks of any length.

    A writer reads the keys, perhaps several times, and then the rows once.
    """

    count: int

    def keys(self) -> Iterable[MixedKeys]: ...

    def rows(self) -> Iterable[NDArray[np.uint8]]: ...


def checked_keys(table: str, source: SortedRows) -> Iterator[MixedKeys]:
    """A search among keys that are out of order would miss some of them."""
    count, last = 0, -1
    for keys in filter(len, source.keys()):
        if int(keys[0]) <= last or (keys[1:] <= keys[:-1]).any():
            raise InvalidModel(f"the keys of table {table!r} are not in rising order")
        count, last = count + len(keys), int(keys[-1])
        yield keys
    if count != source.count:
        raise InvalidModel(f"table {table!r} has {source.count} keys, but {count} were given")


def directory_of(source: SortedRows) -> Iterator[NDArray[np.int64]]:
    """`KeyIndex.directory`, a chunk at a time."""
    bits, next_bucket, before = directory_bits(source.count), 0, 0
    for keys in filter(len, source.keys()):
        buckets = buckets_of(keys, bits)
        # Each key starts the buckets that follow its neighbour's, up to its own.
        started = np.diff(buckets, prepend=next_bucket - 1)
        yield np.arange(before, before + len(keys)).repeat(started)
        next_bucket, before = int(buckets[-1]) + 1, before + len(keys)
    yield np.full(2**bits + 1 - next_bucket, before)
