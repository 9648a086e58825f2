"""Puts rows in the order of their mixed keys, in bounded memory, however many there are."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.model.keys import KEY_BYTES, MixedKeys, unmix
from shardbag.store.backends.local import explained

Rows = NDArray[np.uint8]
Chunk = tuple[MixedKeys, Rows]

# Sorting a run takes about three times its size.
RUN_BYTES = 64 * 2**20


class DuplicateKey(Exception):
    """Two rows have this key. Only their source knows where they came from."""

    def __init__(self, table: str, key: int) -> None:
        self.table, self.key = table, key


class _Run(NamedTuple):
    """Sorted keys in the temporary file, and after them their rows."""

    offset: int
    cuts: list[int]
    """Where each range of the mix starts among them, and where the last one ends."""


class KeySorter:
    """The `SortedRows` of chunks that come in any order. They are read on first use.

    It sorts runs that fit in memory, and keeps them in a temporary file. Mixed keys are spread
    evenly, so it merges by cutting their range into equal parts, which fit in memory too.
    """

    def __init__(
        self, table: str, count: int, row_bytes: int, chunks: Callable[[], Iterable[Chunk]]
    ) -> None:
        self.count = count
        self._table, self._row_bytes, self._chunks = table, row_bytes, chunks
        parts = -(-count * (row_bytes + KEY_BYTES) // RUN_BYTES)
        self._edges = np.array([2**64 * part // parts for part in range(parts)], np.uint64)
        self._runs: list[_Run] = []
        self._file: IO[bytes] | None = None

    def keys(self) -> Iterator[MixedKeys]:
        for part in range(len(self._edges)):
            keys = np.sort(self._keys_in(part))
            self._refuse_repeats(keys)
            yield keys

    def rows(self) -> Iterator[Rows]:
        for part in range(len(self._edges)):
            order = self._keys_in(part).argsort()
            spans = [
                (run.offset + KEY_BYTES * run.cuts[-1], *run.cuts[part : part + 2])
                for run in self._runs
            ]
            yield self._read(spans, self._row_bytes).take(order, axis=0)
        if self._file is not None:
            self._file.close()  # The next table may need the room.

    def _keys_in(self, part: int) -> MixedKeys:
        if self._file is None:
            self._write_runs()
        spans = [(run.offset, *run.cuts[part : part + 2]) for run in self._runs]
        return self._read(spans, KEY_BYTES).view(np.uint64)[:, 0]

    def _write_runs(self) -> None:
        with explained(f"cannot sort table {self._table!r} in {tempfile.gettempdir()} ($TMPDIR)"):
            self._file = file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            for keys, rows in _in_runs(self._chunks()):
                order = keys.argsort()
                keys = keys[order]
                self._refuse_repeats(keys)  # Or one key, repeated, could fill a part past memory.
                cuts = [*keys.searchsorted(self._edges).tolist(), len(keys)]
                self._runs.append(_Run(file.tell(), cuts))
                file.writelines([keys.data, rows.take(order, axis=0).data])
            file.flush()

    def _read(self, spans: list[tuple[int, ...]], width: int) -> Rows:
        """Items of `width` bytes. A span is an array's offset, and a start and a stop in it."""
        assert self._file is not None
        ends = np.cumsum([0, *(stop - start for _, start, stop in spans)])
        items = np.empty((ends[-1], width), np.uint8)
        with explained(f"cannot read the sorted rows of table {self._table!r}"):
            for (offset, start, _), (low, high) in zip(spans, pairwise(ends), strict=True):
                target = items[low:high].ravel().data
                if os.preadv(self._file.fileno(), [target], offset + start * width) < len(target):
                    raise OSError("the temporary file is too short")
        return items

    def _refuse_repeats(self, keys: MixedKeys) -> None:
        if len(twice := keys[1:][keys[1:] == keys[:-1]]):
            raise DuplicateKey(self._table, int(unmix(twice[:1])[0]))


def _in_runs(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    held: list[Chunk] = []
    size = 0
    for chunk in chunks:
        held.append(chunk)
        if (size := size + chunk[0].nbytes + chunk[1].nbytes) >= RUN_BYTES:
            yield _emptied(held)
            size = 0
    if size:
        yield _emptied(held)


def _emptied(held: list[Chunk]) -> Chunk:
    keys, rows = map(np.concatenate, zip(*held, strict=True))
    held.clear()
    return keys, rows
