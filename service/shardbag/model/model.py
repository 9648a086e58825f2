"""`Model`: one version of a model under one plan, as routers and clients know it."""

from dataclasses import dataclass

from shardbag.model.plan import Piece, Plan
from shardbag.model.schema import Schema, Table

# The entries of a version's `requires` that this release understands.
UNDERSTOOD = frozenset({"sequences", "raw_ids", "zch", "position_weights", "row_updates", "keyed"})
# A content id names one table's rows. Versions that have the same rows in a table share its id.
CONTENT_ID_BYTES = 16


def split_content_ids(joined: bytes) -> list[bytes]:
    return [joined[at : at + CONTENT_ID_BYTES] for at in range(0, len(joined), CONTENT_ID_BYTES)]


@dataclass(frozen=True)
class Model:
    """One version of a model: its tables and where their rows are, without the rows themselves."""

    id: str
    name: str
    version: int
    version_uid: str
    schema: Schema
    plan: Plan
    requires: tuple[str, ...] = ()
    line_uid: str = ""
    """The same for all versions that one set of dense layers fits. Older servers give none."""

    @property
    def tables(self) -> tuple[Table, ...]:
        return self.schema.tables

    @property
    def keys(self) -> list[str]:
        """The names of all pooled outputs, in model order."""
        return [out.name for out in self.schema.outputs if out.table.pooling != "none"]

    @property
    def dims(self) -> list[int]:
        tables = [output.table for output in self.schema.outputs]
        return [table.embedding_dim for table in tables if table.pooling != "none"]

    @property
    def sequence_keys(self) -> list[str]:
        """The names of the outputs of tables with no pooling."""
        return [out.name for out in self.schema.outputs if out.table.pooling == "none"]

    @property
    def id_list_features(self) -> list[str]:
        """The features that are sent without weights."""
        return [name for name in self.schema.tables_of if not self.schema.takes_weights(name)]

    @property
    def id_score_list_features(self) -> list[str]:
        """The features that are sent with a weight for each id."""
        return [name for name in self.schema.tables_of if self.schema.takes_weights(name)]

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return self.plan.pieces
