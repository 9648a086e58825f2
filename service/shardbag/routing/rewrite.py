"""What happens to bags before routing: raw ids become rows, and positions become weights."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import offsets_of
from shardbag.model.id_policy import SKIPPED, IdPolicy
from shardbag.request.batch import JaggedBatch
from shardbag.routing.selection import SelectedOutput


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


def plan_rewrites(
    outputs: list[SelectedOutput], first_part: int
) -> tuple[list[Rewrite], dict[str, SelectedOutput]]:
    """The rewrites that these outputs need, and each output with its part and key after them."""
    groups: dict[tuple[int, IdPolicy, bool], list[SelectedOutput]] = defaultdict(list)
    for output in outputs:
        if (policy := output.table.id_policy).mapped_by == "router" or output.position_weights:
            groups[output.part, policy, bool(output.position_weights)].append(output)
    placed = {output.name: output for output in outputs}
    for part, group in enumerate(groups.values(), first_part):
        placed |= {out.name: out._replace(part=part, key=key) for key, out in enumerate(group)}
    return [Rewrite(policy, group) for (_, policy, _), group in groups.items()], placed


def _ids_per_key(batch: JaggedBatch) -> NDArray[np.int64]:
    return np.diff(batch._key_bounds())
