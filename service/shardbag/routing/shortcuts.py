"""Ways to move fewer bytes, or copy them less often, that depend on more than a request's keys."""

from collections.abc import Hashable
from typing import NamedTuple

from shardbag.model.plan import Piece
from shardbag.request.pooled import StoredForm
from shardbag.routing.selection import SelectedOutput


class Shortcuts(NamedTuple):
    """With any of these, the answer comes in groups, which the last hop must assemble."""

    local_tables: frozenset[str] = frozenset()
    """The caller has copies of these, so their outputs are checked and then left out."""
    in_blocks: bool = False
    """A shard's sums for whole tables are a group by themselves, and so are not copied."""
    one_id_keys: tuple[bytes, ...] | None = None
    """For each part, a flag for each key: none of its bags has more than one id. If this is set,
    those bags and sequences travel as stored rows, where `is_smaller_stored`."""
    stacks_sequences: bool = False
    """The sequences are short, so they are looked up side by side, padded to the longest."""

    def stored_form(self, output: SelectedOutput, half: bool) -> StoredForm | None:
        """None for an output that travels as sums."""
        table = output.table
        if self.one_id_keys is None or not is_smaller_stored(output, half):
            return None
        if table.pooling == "none" and self.stacks_sequences:
            return None
        if table.pooling != "none" and not self.one_id_keys[output.part][output.key]:
            return None
        return StoredForm(table.dtype, table.embedding_dim)

    def block_of(self, output: SelectedOutput, pieces: list[Piece], half: bool) -> Hashable:
        """Equal for outputs that one kernel call finishes. None for those that must be merged."""
        table = output.table
        if not self.in_blocks or len(pieces) > 1 or (half and table.pooling == "mean"):
            return None
        return pieces[0].shard, output.part, table.is_weighted, table.id_policy.mapped_by == "shard"


NO_SHORTCUTS = Shortcuts()


def is_smaller_stored(output: SelectedOutput, half: bool) -> bool:
    """Whether a stored row can stand for a bag of one id, and is the cheaper form."""
    table = output.table
    if table.is_weighted or output.position_weights:
        return False
    # At an equal size, a sequence still saves the kernel. A bag would only add a call.
    reply_bytes = table.embedding_dim * (2 if half else 4)
    return (
        table.row_bytes <= reply_bytes if table.pooling == "none" else table.row_bytes < reply_bytes
    )
