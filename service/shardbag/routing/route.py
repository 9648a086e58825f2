"""For requests with the same keys and options: what goes to which shard, and where replies land."""

from collections import defaultdict
from collections.abc import Hashable
from functools import partial

import numpy as np

from shardbag.base.jagged import NO_LIMIT
from shardbag.model.cost import expected_rows, expected_work
from shardbag.model.plan import Piece, Plan
from shardbag.model.schema import Schema
from shardbag.request.request import Request, Signature
from shardbag.routing.output_group import OutputGroup
from shardbag.routing.rewrite import plan_rewrites
from shardbag.routing.selection import SelectedOutput, select_outputs
from shardbag.routing.shortcuts import NO_SHORTCUTS, Shortcuts, is_smaller_stored

_CACHED_VARIANTS = 8
# A kernel call for each sequence costs about as much as moving this many bytes of its rows.
_SHORT_SEQUENCE_BYTES = 2**16
_FEWEST_TO_STACK = 4


class Route:
    """Everything about a lookup that does not depend on its ids, so that it can be reused.

    `live` lists the shards that can be called. If only replicated tables are asked for, any of
    them could answer: then `takes_turns` is true, and `turn` picks one, to spread such requests.

    Outputs find their bags in a list of parts, which `prepare` makes: the request's own, then one
    for each rewrite, then one for each sequence output, in which each id is a bag by itself.
    If `stacks_sequences`, those last parts are one, with a key for each sequence.
    """

    def __init__(
        self,
        schema: Schema,
        plan: Plan,
        signature: Signature,
        live: frozenset[int],
        turn: int = 0,
        shortcuts: Shortcuts = NO_SHORTCUTS,
    ) -> None:
        self._make_variant = partial(Route, schema, plan, signature, live, turn)
        self._variants: dict[Shortcuts, Route] = {}
        self.outputs = outputs = select_outputs(schema, plan, signature)
        pooled = [output for output in outputs if output.table.pooling != "none"]
        self.keys = [output.name for output in pooled]
        self.dims = [output.table.embedding_dim for output in pooled]
        self.half = half = signature.options.dtype == "fp16"
        self.value_bytes = 2 if half else 4
        self.has_groups = signature.groups is not None or shortcuts != NO_SHORTCUTS
        """Whether the answer's pooled outputs are in `Pooled._groups`."""
        self.uses_copies = bool(shortcuts.local_tables)
        self.row_limits = _row_limits(outputs, signature)
        self.keyed_outputs = {output.name: output for output in outputs if output.table.keyed}
        self.string_features = {o.feature for o in outputs if o.table.has_string_keys}
        self.integer_features = {o.feature for o in outputs if not o.table.has_string_keys}
        self._may_be_stored = _keys_that_may_be_stored(pooled, signature, half)

        remote = {out.name: out for out in outputs if out.table.name not in shortcuts.local_tables}
        self.pieces = pieces = _choose_pieces(list(remote.values()), live, turn)
        self.takes_turns = all(o.table_plan.sharding == "data_parallel" for o in remote.values())
        # A local output is still rewritten if that counts skipped ids or may refuse a bag.
        needed = [
            output
            for output in outputs
            if output.name in remote or output.table.id_policy.drops_ids or output.position_weights
        ]
        self.rewrites, rewritten = plan_rewrites(needed, first_part=len(signature.keys))

        grouped: dict[Hashable, list[SelectedOutput]] = defaultdict(list)
        # Pooled outputs of one batch size share a group, unless a shortcut parts them.
        size_of_part = signature.groups or (0,) * len(signature.keys)
        if shortcuts == NO_SHORTCUTS:
            grouped |= {(size, None, None): [] for size in size_of_part or (0,)}
        stored = {o.name: form for o in remote.values() if (form := shortcuts.stored_form(o, half))}
        for output in pooled:
            if output.name in remote:
                placed, form = rewritten[output.name], stored.get(output.name)
                block = shortcuts.block_of(placed, pieces[output.name], half and form is None)
                grouped[size_of_part[output.part], form, block].append(placed)
        members = list(grouped.values())
        position = {name: at for at, name in enumerate(self.keys)}
        self.positions = [[position[output.name] for output in each] for each in members]
        """For each group of pooled outputs: their positions in `keys`."""

        # A sequence has a row for each id, so it is a group by itself, unless they are stacked.
        self.sequences = [rewritten[o.name] for o in remote.values() if o.table.pooling == "none"]
        self.stored_sequences = {o.name: stored[o.name] for o in self.sequences if o.name in stored}
        self.stacks_sequences = shortcuts.stacks_sequences and bool(self.sequences)
        numbered, first = list(enumerate(self.sequences)), len(signature.keys) + len(self.rewrites)
        if self.stacks_sequences:
            members.append([output._replace(part=first, key=n) for n, output in numbered])
        else:
            members += [[output._replace(part=first + n, key=0)] for n, output in numbered]
        self.groups = [
            OutputGroup(index, each, plan, pieces, half, bool(each) and each[0].name in stored)
            for index, each in enumerate(members)
        ]
        calls = [call for group in self.groups for call in group.kernel_calls]
        self.kernel_calls = sorted(calls, key=lambda call: call.shard)

        self._sample_bytes = sum(self.dims) * self.value_bytes
        self._row_bytes = [
            (output.part, output.key, output.table.embedding_dim * self.value_bytes)
            for output in outputs
            if output.table.pooling == "none"
        ]
        self._sequence_parts = {part for part, _, _ in self._row_bytes}

    def variant(self, shortcuts: Shortcuts) -> "Route":
        """This route with shortcuts. The last few are kept."""
        route = self._variants.pop(shortcuts, None) or self._make_variant(shortcuts)
        self._variants[shortcuts] = route
        if len(self._variants) > _CACHED_VARIANTS:
            del self._variants[next(iter(self._variants))]
        return route

    def one_id_keys(self, request: Request) -> tuple[bytes, ...]:
        """For `Shortcuts`. Keys that would gain nothing are not flagged, so variants are few."""
        found = []
        for part, flags in zip(request.parts, self._may_be_stored, strict=True):
            if flags is None:
                found.append(bytes(len(part.keys)))
            else:
                longest = part.lengths.reshape(len(flags), -1).max(axis=1, initial=0)
                found.append((flags & (longest <= 1)).tobytes())
        return tuple(found)

    def reply_bytes(self, request: Request) -> int:
        """The bytes of the answer's values. A variable batch counts as if it were expanded."""
        total = request.largest_batch * self._sample_bytes
        if self._row_bytes:
            counts = zip(self._sequence_counts(request), self._row_bytes, strict=True)
            total += sum([count * row_bytes for count, (_, _, row_bytes) in counts])
        return total

    def has_many_short_sequences(self, request: Request) -> bool:
        """For `Shortcuts`. A model with an nn.Embedding for each field asks for such sequences."""
        if len(self._row_bytes) < _FEWEST_TO_STACK:
            return False
        counts = self._sequence_counts(request)
        longest, widths = max(counts), [row_bytes for _, _, row_bytes in self._row_bytes]
        padding = sum([(longest - n) * width for n, width in zip(counts, widths, strict=True)])
        room = _SHORT_SEQUENCE_BYTES * len(counts)
        return longest * sum(widths) <= room and 8 * padding <= room

    def _sequence_counts(self, request: Request) -> list[int]:
        by_part = {
            part: request.parts[part].lengths.reshape(len(request.parts[part].keys), -1).sum(1)
            for part in self._sequence_parts
        }
        return [by_part[part].item(key) for part, key, _ in self._row_bytes]


def _keys_that_may_be_stored(
    pooled: list[SelectedOutput], signature: Signature, half: bool
) -> list[np.ndarray | None]:
    """For each part: a flag for each key, or None if no key has it."""
    flags = [np.zeros(len(keys), np.bool_) for keys in signature.keys]
    for output in pooled:
        flags[output.part][output.key] |= is_smaller_stored(output, half)
    return [each if each.any() else None for each in flags]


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
            work[piece.shard] += expected_work(
                output.table, expected_rows(output.table, piece), piece.start
            )
    return chosen
