"""A very large request as several smaller ones, and their answers as one again."""

from collections import defaultdict

import numpy as np

from shardbag.base.jagged import Integers, take_runs
from shardbag.request.batch import JaggedBatch
from shardbag.request.pooled import Pooled, SequenceOutput
from shardbag.request.request import Request
from shardbag.routing.route import Route

SLICED_FROM_IDS = 2**21
_IDS_PER_SLICE = 2**18


class Slices:
    """Runs of a request's samples, each with about the same number of ids.

    A pooled bag is never cut, so its sum has the same bits as without slices.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        for part in request.parts:
            part._check()  # A client's arrays are still its caller's.
        self._offsets = [part.offsets for part in request.parts]
        by_sample = sum([_by_key(part).sum(axis=0) for part in request.parts], np.zeros(1, "i8"))
        before = np.append(0, by_sample.cumsum())
        goals = np.arange(_IDS_PER_SLICE, request.num_ids, _IDS_PER_SLICE)
        self._cuts = np.unique([0, *before.searchsorted(goals), request.batch_size]).tolist()
        self.most_ids = int(np.diff(before[self._cuts]).max())

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def __getitem__(self, number: int) -> Request:
        return self._request(number, self.samples_of(number))

    def samples_of(self, number: int) -> slice:
        return slice(*self._cuts[number : number + 2])

    def in_place(self, number: int) -> Request:
        """A slice after empty bags, so that its samples have the numbers that they had."""
        return self._request(number, slice(0, self.samples_of(number).stop))

    def _bounds(self, number: int, offsets: Integers, size: int) -> tuple[Integers, Integers]:
        """For each key of a part: where the slice's ids start, and where they stop."""
        first_bags, samples = np.arange(0, len(offsets) - 1, size), self.samples_of(number)
        return offsets[first_bags + samples.start], offsets[first_bags + samples.stop]

    def _request(self, number: int, samples: slice) -> Request:
        whole, parts, size = self.request, [], samples.stop - samples.start
        for part, offsets in zip(whole.parts, self._offsets, strict=True):
            starts, stops = self._bounds(number, offsets, whole.batch_size)
            inside = starts[:, None], stops[:, None]
            lengths = offsets[1:].reshape(len(starts), -1)[:, samples].clip(*inside)
            lengths -= offsets[:-1].reshape(len(starts), -1)[:, samples].clip(*inside)
            ids, runs = part.values, (starts, stops - starts)
            weights = None if part.weights is None else take_runs(part.weights, *runs)
            parts.append(
                JaggedBatch._unchecked(
                    part.keys, take_runs(ids, *runs), lengths.ravel(), weights, size
                )
            )
        request = Request(parts, size, whole.options)
        request.id_kinds = whole.id_kinds
        return request


class _SequenceSlices(Slices):
    """Nothing is pooled, so long bags are cut too. Each slice has a share of every key's ids."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.most_ids = _IDS_PER_SLICE

    def __len__(self) -> int:
        return -(-self.request.num_ids // _IDS_PER_SLICE)

    def samples_of(self, number: int) -> slice:
        return slice(0, self.request.batch_size)

    def _bounds(self, number: int, offsets: Integers, size: int) -> tuple[Integers, Integers]:
        starts, counts = offsets[:-1:size], np.diff(offsets[::size])
        return starts + counts * number // len(self), starts + counts * (number + 1) // len(self)


def slices_of(request: Request, route: Route) -> Slices | None:
    """A variable batch has no samples to be cut by."""
    if request.is_variable:
        return None
    has_long_bags = request.num_bags <= _IDS_PER_SLICE
    return _SequenceSlices(request) if has_long_bags and not route.keys else Slices(request)


def _by_key(part: JaggedBatch) -> Integers:
    return part.lengths.reshape(len(part.keys), -1)


class JoinedAnswer:
    """Takes the answers to the slices in order, and writes each into its place."""

    def __init__(self, slices: Slices, route: Route) -> None:
        self._slices, self._route, request = slices, route, slices.request
        dtype, size = np.float16 if route.half else np.float32, request.batch_size
        values = np.empty((size, sum(route.dims)), dtype)
        self._pooled = Pooled(route.keys[:], route.dims[:], values, 0, [], {})
        self._filled: dict[str, int] = defaultdict(int)
        for output in route.outputs:
            if output.table.pooling == "none":
                count = int(request.parts[output.part]._lengths_of(output.key).sum())
                rows = np.empty((count, output.table.embedding_dim), dtype)
                self._pooled.sequences[output.name] = SequenceOutput(rows, np.zeros(size, "i4"))

    def add(self, number: int, own: Pooled) -> None:
        whole, samples = self._pooled, self._slices.samples_of(number)
        whole.version, whole.values[samples] = own.version, own.values
        whole.missing += own.missing
        for name, (rows, lengths) in own.sequences.items():
            whole.sequences[name].values[self._filled[name] :][: len(rows)] = rows
            whole.sequences[name].lengths[samples] += lengths
            self._filled[name] += len(rows)
        for name, counts in (own._unknown or {}).items():
            whole._unknown = unknown = whole._unknown or {}
            unknown.setdefault(name, np.zeros(len(whole.values), np.int32))[samples] += counts

    def finish(self) -> Pooled:
        """An output that any slice lacked is all zeros."""
        whole, missing = self._pooled, set(self._pooled.missing)
        for name, (rows, lengths) in whole.sequences.items():
            whole.sequences[name] = SequenceOutput(rows[: self._filled[name]], lengths)
        whole.missing = [output.name for output in self._route.outputs if output.name in missing]
        for name in whole.missing:
            (whole.sequences[name].values if name in whole.sequences else whole[name]).fill(0)
        return whole
