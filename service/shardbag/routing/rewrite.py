"""Bags before routing: raw ids become rows or mixed keys, and positions weights."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from shardbag import native
from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import Integers, offsets_of
from shardbag.model.id_policy import SKIPPED, IdPolicy
from shardbag.request.batch import JaggedBatch
from shardbag.routing.selection import SelectedOutput

_NONE_SKIPPED = np.empty(0, np.int64)


class Rewrite:
    """Maps raw ids to rows, and adds position weights, for outputs that share a part and a policy.

    The result is a new part with a key for each output. The request's own part stays as it is,
    since another table may read the same feature under another policy.
    """

    def __init__(self, policy: IdPolicy, outputs: list[SelectedOutput]) -> None:
        self.part, self.policy, self.outputs = outputs[0].part, policy, outputs
        self._keys = [output.key for output in outputs]
        self._num_rows = np.array([output.table.num_embeddings for output in outputs])
        weights = [output.position_weights for output in outputs]
        self._max_lengths = np.array(list(map(len, weights)))
        self._first_weights = offsets_of(self._max_lengths)[:-1]
        self._weights = np.concatenate(weights).astype(np.float32)

    def apply(self, source: JaggedBatch) -> tuple[JaggedBatch, NDArray[np.int64]]:
        """The new part, and how many ids each of its keys lost by being skipped."""
        (batch,) = source._take(self._keys)
        given = counts = _ids_per_key(batch)
        batch.values = self.policy.rows_of(batch.values, self._num_rows.repeat(counts))
        if self.outputs[0].table.keyed:
            batch.values = _mixed(batch.values)
        if self.policy.drops_ids:
            batch = batch._keep(np.flatnonzero(batch.values != SKIPPED))
            counts = _ids_per_key(batch)
        if len(self._weights):
            batch.weights = self._position_weights(batch)
        return batch, given - counts

    def _position_weights(self, batch: JaggedBatch) -> NDArray[np.float32]:
        """For each id, the weight of its position in its bag."""
        size, lengths = batch.batch_size, batch.lengths
        for bag in np.flatnonzero(lengths > self._max_lengths.repeat(size))[:1].tolist():
            output = self.outputs[bag // size]
            raise InvalidRequest(
                f"feature {output.feature!r}: sample {bag % size} has {lengths[bag]} ids, but "
                f"table {output.table.name!r} weighs only {len(output.position_weights)} positions"
            )
        shifts = self._first_weights.repeat(size) - batch.offsets[:-1]
        weights: NDArray[np.float32]
        weights = self._weights.take(np.arange(len(batch.values)) + shifts.repeat(lengths))
        return weights


class MixKeys(Rewrite):
    """For keyed tables. It mixes the whole part, which costs less than taking their keys out."""

    def apply(self, source: JaggedBatch) -> tuple[JaggedBatch, NDArray[np.int64]]:
        mixed, lengths, weights = _mixed(source.values), source.lengths, source.weights
        batch = JaggedBatch._unchecked(source.keys, mixed, lengths, weights, source.batch_size)
        return batch, _NONE_SKIPPED


def plan_rewrites(
    outputs: list[SelectedOutput], first_part: int
) -> tuple[list[Rewrite], dict[str, SelectedOutput]]:
    """The rewrites that these outputs need, and each output with its part and key after them."""
    groups: dict[tuple[int, IdPolicy, bool], list[SelectedOutput]] = defaultdict(list)
    for output in outputs:
        table, has_positions = output.table, bool(output.position_weights)
        if table.id_policy.mapped_by == "router" or table.keyed or has_positions:
            groups[output.part, table.id_policy, has_positions].append(output)
    rewrites, placed = [], {output.name: output for output in outputs}
    for part, ((_, policy, has_positions), group) in enumerate(groups.items(), first_part):
        only_mixes = group[0].table.keyed and not has_positions
        rewrites.append((MixKeys if only_mixes else Rewrite)(policy, group))
        for key, output in enumerate(group):
            placed[output.name] = output._replace(part=part, key=output.key if only_mixes else key)
    return rewrites, placed


def _mixed(keys: Integers) -> NDArray[np.int64]:
    mixed = np.empty(len(keys), np.int64)
    native.mix_keys(keys, mixed)
    return mixed


def _ids_per_key(batch: JaggedBatch) -> NDArray[np.int64]:
    return np.diff(batch._key_bounds())
