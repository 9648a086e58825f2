"""For requests with the same keys and options: what goes to which shard, and where replies land."""

from collections import defaultdict

import numpy as np

from shardbag.base.jagged import NO_LIMIT
from shardbag.model.cost import expected_work
from shardbag.model.plan import Piece, Plan
from shardbag.model.schema import Schema
from shardbag.request.request import Request, Signature
from shardbag.routing.output_group import OutputGroup
from shardbag.routing.rewrite import plan_rewrites
from shardbag.routing.selection import SelectedOutput, select_outputs


class Route:
    """Everything about a lookup that does not depend on its ids, so that it can be reused.

    `live` lists the shards that can be called. If only replicated tables are asked for, any of
    them could answer: then `takes_turns` is true, and `turn` picks one, to spread such requests.

    Outputs find their bags in a list of parts, which `prepare` makes: the request's own, then one
    for each rewrite, then one for each sequence output, in which each id is a bag by itself.
    """

    def __init__(
        self, schema: Schema, plan: Plan, signature: Signature, live: frozenset[int], turn: int = 0
    ) -> None:
        self.outputs = outputs = select_outputs(schema, plan, signature)
        pooled = [output for output in outputs if output.table.pooling != "none"]
        self.keys = [output.name for output in pooled]
        self.dims = [output.table.embedding_dim for output in pooled]
        half = signature.options.dtype == "fp16"
        self.is_variable = signature.groups is not None
        self.value_bytes = 2 if half else 4
        self.pieces = pieces = _choose_pieces(outputs, live, turn)
        self.takes_turns = all(out.table_plan.sharding == "data_parallel" for out in outputs)
        self.row_limits = _row_limits(outputs, signature)
        self.rewrites, rewritten = plan_rewrites(outputs, first_part=len(signature.keys))

        # Pooled outputs of one batch size share a group. Only a variable batch has several.
        group_of_part = signature.groups or (0,) * len(signature.keys)
        members: list[list[SelectedOutput]] = [[] for _ in range(max(group_of_part, default=0) + 1)]
        for output in pooled:
            members[group_of_part[output.part]].append(rewritten[output.name])
        # A sequence has a row for each id, so it is a group by itself.
        self.sequences = [rewritten[out.name] for out in outputs if out.table.pooling == "none"]
        for part, output in enumerate(self.sequences, len(signature.keys) + len(self.rewrites)):
            members.append([output._replace(part=part, key=0)])
        self.groups = [OutputGroup(n, each, plan, pieces, half) for n, each in enumerate(members)]
        calls = [call for group in self.groups for call in group.kernel_calls]
        self.kernel_calls = sorted(calls, key=lambda call: call.shard)

        self._sample_bytes = sum(self.dims) * self.value_bytes
        self._row_bytes = [
            (output.part, output.key, output.table.embedding_dim * self.value_bytes)
            for output in outputs
            if output.table.pooling == "none"
        ]

    def reply_bytes(self, request: Request) -> int:
        """The bytes of the answer's values. A variable batch counts as if it were expanded."""
        total = request.largest_batch * self._sample_bytes
        for part, key, row_bytes in self._row_bytes:
            total += int(request.parts[part]._lengths_of(key).sum()) * row_bytes
        return total


def _row_limits(outputs: list[SelectedOutput], signature: Signature) -> list[np.ndarray]:
    """For each part and key: the first invalid id, set by the smallest table that needs rows."""
    limits = [np.full(len(keys), NO_LIMIT, np.uint64) for keys in signature.keys]
    for output in outputs:
        if not output.table.id_policy.takes_any_id:
            so_far = int(limits[output.part][output.key])
            limits[output.part][output.key] = min(so_far, output.table.num_embeddings)
    return limits


def _choose_pieces(
    outputs: list[SelectedOutput], live: frozenset[int], turn: int
) -> dict[str, list[Piece]]:
    """The pieces that answer each output: all of its table's, or one copy of a replicated table."""
    chosen = {}
    work: dict[int, float] = defaultdict(float)
    # Replicated tables go last, to join the least busy of the shards that are called anyway.
    for output in sorted(outputs, key=lambda out: out.table_plan.sharding == "data_parallel"):
        sharding, pieces = output.table_plan
        if sharding == "data_parallel":
            usable = [piece for piece in pieces if piece.shard in live] or pieces
            if called := [piece for piece in usable if piece.shard in work]:
                pieces = [min(called, key=lambda piece: work[piece.shard])]
            else:
                pieces = [usable[turn % len(usable)]]
        chosen[output.name] = pieces
        for piece in pieces:
            work[piece.shard] += expected_work(output.table, piece.rows, piece.start)
    return chosen
