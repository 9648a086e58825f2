"""Works out a lookup from the checkpoint alone, in float64, without the service's kernels."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.sources import Source
from shardbag.model.keys import mix
from shardbag.store.packing import chunk_ranges, pack_rows, unpack_rows
from shardbag.verify.probes import Int64s, Probe

Float64s = NDArray[np.float64]
# Of a row's largest value. A GPU dequantizes in fp16 arithmetic.
_TOLERANCE = {"fp32": 1e-6, "fp16": 1e-6, "int8": 2**-9, "int4": 2**-9}
_FP32_EPSILON = 2**-23


class Expected(NamedTuple):
    """A row for each bag, or for each id of a sequence."""

    exact: Float64s
    """From the checkpoint's values."""
    stored: Float64s
    """From those values once they are rounded to the table's dtype, as an import rounds them."""
    tolerance: Float64s
    """How far arithmetic may take a right answer from `stored`, as one column."""
    lengths: Int64s
    """The ids of each bag that count."""
    unknown: int
    """How many keys the source lacks."""


class Reference:
    """The right answers for one table. It reads only the checkpoint's rows that are asked for."""

    def __init__(self, source: Source) -> None:
        self.table, self._id_map, self._packed = source.table, source.id_map, source.rows.packed
        self._read, self._source_rows = source.rows.open(), source.rows.shape[0]
        self.keys, self._key_rows = _keys_and_rows(source)

    def expected(self, bags: Probe, weights: NDArray[np.float32] | None) -> Expected:
        table, count = self.table, len(bags.lengths)
        bag_of = np.repeat(np.arange(count), bags.lengths)
        scale = self._position_weights(bags) if weights is None else weights.astype(np.float64)
        rows = self._rows(bags.ids)
        is_kept = (rows >= 0) & (rows < self._source_rows)
        unknown = int(np.count_nonzero(~is_kept)) if table.keyed else 0
        if table.keyed and not table.drops_ids:
            is_kept = np.ones(len(rows), np.bool_)
        rows, bag_of, scale = rows[is_kept], bag_of[is_kept], scale[is_kept]
        lengths = np.bincount(bag_of, minlength=count)
        exact, stored = self._values(rows)
        slack = np.abs(stored).max(axis=1, keepdims=True) * _TOLERANCE[table.dtype]
        if table.pooling == "none":
            return Expected(exact, stored, slack, lengths, unknown)

        def pool(values: Float64s, factors: Float64s) -> Float64s:
            sums = np.zeros((count, values.shape[1]))
            np.add.at(sums, bag_of, values * factors[:, None])
            return sums / np.maximum(lengths, 1)[:, None] if table.pooling == "mean" else sums

        # Each addition in fp32 may round once more.
        slack *= 1 + lengths[bag_of, None] * _FP32_EPSILON / _TOLERANCE[table.dtype]
        return Expected(
            pool(exact, scale), pool(stored, scale), pool(slack, abs(scale)), lengths, unknown
        )

    def _rows(self, ids: Int64s) -> Int64s:
        # Not `IdPolicy.rows_of`: the router uses that, so a fault in it would pass the check.
        if self._id_map:
            return self._id_map.rows_of(ids)
        if keyed := self.table.keyed:
            # A row past the source's stands for one of those that unknown keys get.
            rows = self._source_rows + keyed.fallback_of(mix(ids)) + np.zeros(len(ids), np.int64)
            is_known = np.isin(ids, self.keys)
            rows[is_known] = self._key_rows[self.keys.searchsorted(ids[is_known])]
            return rows
        if self.table.ids == "modulo":
            return ids % self.table.num_embeddings
        if self.table.ids == "modulo_unsigned":
            return (ids.view(np.uint64) % np.uint64(self.table.num_embeddings)).astype(np.int64)
        return ids

    def _position_weights(self, bags: Probe) -> Float64s:
        if not (weights := self.table.position_weights_of(bags.feature)):
            return np.ones(len(bags.ids))
        starts = bags.lengths.cumsum() - bags.lengths
        positions: Int64s = np.arange(len(bags.ids)) - np.repeat(starts, bags.lengths)
        return np.array(weights, np.float64)[positions]

    def _values(self, rows: Int64s) -> tuple[Float64s, Float64s]:
        table = self.table
        distinct, places = np.unique(rows, return_inverse=True)
        own, others = np.split(distinct, [distinct.searchsorted(self._source_rows)])
        runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1) if len(own) else []
        read = [self._read(int(run[0]), int(run[-1]) + 1) for run in runs]
        if table.keyed:
            read.append(table.keyed.fallback_rows(table.embedding_dim)[others - self._source_rows])
        exact = stored = np.concatenate(read) if read else np.zeros((0, table.embedding_dim))
        if not self._packed or self._packed.dtype != table.dtype:
            try:
                stored = unpack_rows(pack_rows(exact, table.dtype), table.dtype, exact.shape[1])
            except InvalidModel:
                raise InvalidModel(
                    f"table {table.name!r}: the checkpoint has values that {table.dtype} cannot "
                    "hold, so it is not the one that is served"
                ) from None
        return exact[places].astype(np.float64), stored[places].astype(np.float64)


def _keys_and_rows(source: Source) -> tuple[Int64s, Int64s]:
    """A keyed table's keys in rising order, and the source's row of each."""
    keys, rows = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    if source.keys:
        read = source.keys.open()
        for start, stop in chunk_ranges(source.table, source.rows.shape[0]):
            own, keyed_rows = read(start, stop)
            keys.append(own)
            rows.append(np.arange(start, stop)[keyed_rows])
    order = (joined := np.concatenate(keys)).argsort()
    return joined[order], np.concatenate(rows)[order]
