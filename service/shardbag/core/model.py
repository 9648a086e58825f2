"""`Model`: one version of a model under one plan, as routers and clients know it."""

from dataclasses import dataclass

from shardbag.core.plan import Piece, Plan
from shardbag.core.schema import Schema, Table


@dataclass(frozen=True)
class Model:
    id: str
    name: str
    version: int
    version_uid: str
    schema: Schema
    plan: Plan
    requires: tuple[str, ...] = ()

    @property
    def tables(self) -> tuple[Table, ...]:
        return self.schema.tables

    @property
    def keys(self) -> list[str]:
        """The names of all outputs, in model order."""
        return [output.name for output in self.schema.outputs]

    @property
    def dims(self) -> list[int]:
        return [output.table.embedding_dim for output in self.schema.outputs]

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
