"""What a model holds: its tables, and the outputs that they give."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

from shardbag.base.errors import InvalidModel
from shardbag.base.names import first_repeated
from shardbag.model.id_policy import ID_POLICIES, IdPolicy, IdPolicyName
from shardbag.model.keyed import Keyed
from shardbag.model.keys import KEY_RANGE

Dtype = Literal["fp32", "fp16", "int8", "int4"]
Pooling = Literal["sum", "mean", "none"]
Sharding = Literal["auto", "table_wise", "row_wise", "data_parallel"]

ROW_ALIGNMENT = 16
SCALE_AND_BIAS_BYTES = 4


def row_bytes(dtype: Dtype, dim: int) -> int:
    """The distance between stored rows, in the layout that FBGEMM reads on CPU and GPU."""
    used = {
        "fp32": 4 * dim,
        "fp16": 2 * dim,
        "int8": SCALE_AND_BIAS_BYTES + dim,
        "int4": SCALE_AND_BIAS_BYTES + (dim + 1) // 2,
    }[dtype]
    return -(-used // ROW_ALIGNMENT) * ROW_ALIGNMENT


@dataclass(frozen=True)
class Table:
    """One embedding table. `sharding`, `ids_per_bag` and `traffic` are for the planner.

    So is a keyed table's `num_embeddings`, which stays as it is while keys come and go.
    """

    name: str
    num_embeddings: int
    embedding_dim: int
    feature_names: tuple[str, ...]
    pooling: Pooling
    is_weighted: bool = False
    dtype: Dtype = "fp32"
    sharding: Sharding = "auto"
    ids_per_bag: float = 1.0
    ids: IdPolicyName = "exact"
    position_weights: tuple[tuple[float, ...], ...] = ()
    """If any: for each feature, the weight of each position in a bag. An empty one means 1s."""
    traffic: tuple[tuple[int, float], ...] = ()
    """If known: rising points (row, the share of lookups that go to earlier rows)."""
    keyed: Keyed | None = None
    """Set exactly if `ids` is `keyed`."""

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise InvalidModel(f"table {self.name!r}: {problem}")

    def _problem(self) -> str | None:
        choices = {"pooling": Pooling, "dtype": Dtype, "sharding": Sharding, "ids": IdPolicyName}
        for field, kind in choices.items():
            if (value := getattr(self, field)) not in get_args(kind):
                return f"{field} is {value!r}; this release knows {', '.join(get_args(kind))}"
        if self.num_embeddings < 1 or self.embedding_dim < 1:
            return f"its shape is {self.num_embeddings} x {self.embedding_dim}, which holds nothing"
        if not self.name or not self.feature_names or not all(self.feature_names):
            return "it needs a name and at least one feature, and no name may be empty"
        if twice := first_repeated(self.feature_names):
            return f"feature {twice!r} is listed twice"
        if (self.is_weighted or self.position_weights) and self.pooling != "sum":
            return (
                "a weighted table must use sum pooling; torch defines no weighted mean or sequence"
            )
        if self.position_weights and self.is_weighted:
            return "its weights come from positions, so it cannot also be is_weighted"
        if self.position_weights and len(self.position_weights) != len(self.feature_names):
            return "it needs one list of position weights for each feature"
        if self.sharding == "row_wise" and not self.id_policy.can_be_cut:
            return "a ZCH table is mapped on its shard, so it cannot be row_wise"
        if (self.ids == "keyed") != (self.keyed is not None):
            return "a table has keys exactly if it has ids: keyed"
        if self.keyed and self.keyed.unknown == "skip" and self.position_weights:
            return "it cannot skip unknown keys, since positions are weighed before keys are found"
        return self.keyed.problem(self.embedding_dim) if self.keyed else None

    def position_weights_of(self, feature: str) -> tuple[float, ...]:
        """Empty where the feature has none."""
        return self._position_weights.get(feature, ()) if self.position_weights else ()

    @cached_property
    def _position_weights(self) -> dict[str, tuple[float, ...]]:
        return dict(zip(self.feature_names, self.position_weights, strict=True))

    @property
    def id_policy(self) -> IdPolicy:
        return ID_POLICIES[self.ids]

    @property
    def drops_ids(self) -> bool:
        """Whether an id that has no row is left out of its bag."""
        return self.keyed.unknown == "skip" if self.keyed else self.id_policy.drops_ids

    @property
    def has_string_keys(self) -> bool:
        return self.keyed is not None and self.keyed.key_type == "string"

    @property
    def can_be_copied(self) -> bool:
        """Whether another process than a shard can pool it, as a local table."""
        return not (self.id_policy.has_id_map or (self.keyed and self.position_weights))

    @property
    def span(self) -> int:
        """Its pieces cover `range(span)`: of its rows, or of the top bits of its mixed keys."""
        return KEY_RANGE if self.keyed else self.num_embeddings

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.dtype, self.embedding_dim)

    @property
    def nbytes(self) -> int:
        return self.num_embeddings * self.row_bytes


@dataclass(frozen=True)
class Output:
    """One feature looked up in one table: a run of columns in the result."""

    name: str
    feature: str
    table: Table


@dataclass(frozen=True)
class Schema:
    """A model's tables, in the order in which they were configured."""

    tables: tuple[Table, ...]

    def __post_init__(self) -> None:
        if twice := first_repeated(table.name for table in self.tables):
            raise InvalidModel(f"two tables are named {twice!r}")
        if twice := first_repeated(output.name for output in self.outputs):
            raise InvalidModel(f"two outputs would be named {twice!r}; rename a feature or a table")

    @cached_property
    def by_name(self) -> dict[str, Table]:
        return {table.name: table for table in self.tables}

    @cached_property
    def tables_of(self) -> dict[str, list[Table]]:
        """The tables that serve each feature."""
        tables: dict[str, list[Table]] = {}
        for table in self.tables:
            for feature in table.feature_names:
                tables.setdefault(feature, []).append(table)
        return tables

    @cached_property
    def outputs(self) -> tuple[Output, ...]:
        """Every output in model order: unweighted tables, then weighted ones."""
        return tuple(
            Output(self._output_name(feature, table), feature, table)
            for table in sorted(self.tables, key=lambda table: table.is_weighted)
            for feature in table.feature_names
        )

    def _output_name(self, feature: str, table: Table) -> str:
        return feature if len(self.tables_of[feature]) == 1 else f"{feature}@{table.name}"

    def takes_weights(self, feature: str) -> bool:
        """Whether this is an id score list feature, as opposed to an id list feature."""
        return any(table.is_weighted for table in self.tables_of[feature])
