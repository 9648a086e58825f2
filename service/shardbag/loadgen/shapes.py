"""The table sizes of well-known models."""

from dataclasses import dataclass, replace

from shardbag.model.schema import Dtype, Pooling, Schema, Table


@dataclass(frozen=True)
class Shape:
    """Each table's row count and ids per bag. Every table has one feature."""

    rows: tuple[int, ...]
    ids_per_bag: tuple[int, ...]
    dim: int
    pooling: Pooling = "sum"
    dtype: Dtype = "int8"

    def capped(self, max_rows: int) -> "Shape":
        return replace(self, rows=tuple(min(rows, max_rows) for rows in self.rows))

    def schema(self, dtype: Dtype | None = None, weighted: bool = False) -> Schema:
        """Tables `t0`, `t1`, ..., which serve the features `f0`, `f1`, ..."""
        kind = (self.pooling, weighted, dtype or self.dtype)
        return Schema(
            tuple(
                Table(f"t{i}", rows, self.dim, (f"f{i}",), *kind, ids_per_bag=ids)
                for i, (rows, ids) in enumerate(zip(self.rows, self.ids_per_bag, strict=True))
            )
        )


# MLPerf's DLRM-v2: mlcommons/training, recommendation_v2/torchrec_dlrm.
DLRM = Shape(
    rows=(
        40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956,
        405_282, 10, 2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152,
        12_973, 108, 36,
    ),
    ids_per_bag=(3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1),
    dim=128,
)  # fmt: skip

# Criteo Kaggle: mlcommons/inference, recommendation/dlrm.
CRITEO = Shape(
    rows=(
        1_460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5_683, 8_351_593,
        3_194, 27, 14_992, 5_461_306, 10, 5_652, 2_173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572,
    ),
    ids_per_bag=(1,) * 26,
    dim=16,
)  # fmt: skip

# MLPerf's DLRMv3: mlcommons/inference, recommendation/dlrm_v3. The tables are item, user and
# category. A sample is one user, with 4,096 past items, 2,048 candidates and their categories.
HISTORY = Shape(
    rows=(1_000_000_000, 10_000_000, 128),
    ids_per_bag=(6_144, 1, 6_144),
    dim=512,
    pooling="none",
    dtype="fp16",
)

SHAPES = {"dlrm": DLRM, "criteo": CRITEO, "history": HISTORY}
