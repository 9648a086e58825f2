"""The models whose plans are pinned. A change to one needs new pins: add another instead."""

import json

import shardbag
from tests.compatibility import user
from tests.compatibility.reference import table
from tests.support.cluster import ROOT


def _varied(count, most_rows, **options):
    """Tables of many shapes. Arithmetic, since a random generator's output may change."""
    return [
        table(
            f"t{i}",
            (4, 16, 33, 64, 128)[i * 3 % 5],
            max((i + 1) * 2_654_435_761 % most_rows >> (i * 5 % 13), 1),
            ids_per_bag=(1, 1, 2.5, 40, 0.1, 1, 7)[i % 7],
            **{key: values[i % len(values)] for key, values in options.items()},
        )
        for i in range(count)
    ]


def _sample(**ids):
    """One request for each feature, with the ids in bags of five."""
    return [
        {"features": {key: [values[at : at + 5] for at in range(0, len(values), 5)]}}
        for key, values in ids.items()
    ]


_POLICIES = ("exact", "skip", "modulo", "modulo_unsigned", "zch")
_DTYPES = ("fp32", "fp16", "int8", "int4")
_HINTS = ("auto", "table_wise", "row_wise", "auto", "data_parallel", "auto")

MODELS = {
    "dlrm": ROOT / "examples/dlrm.yaml",
    "no_tables": [],
    "one_row": [table("only", 1, 1)],
    "few_rows": [table(f"t{rows}", 8, rows) for rows in (1, 2, 3, 5, 1000)],
    "equal": [table(name, 64, 10**6) for name in "dbeac"],
    "many_tiny": [table("big", 64, 10**7, ids_per_bag=200), *_varied(70, 3000)],
    "near_tiny": [
        table("big", 16, 2**19, ids_per_bag=9),
        *[table(f"t{rows}", 16, rows) for rows in (2**14 + 1, 2**14, 2**13, 2**12, 2**11)],
    ],
    "tiny_by_bytes": [table(f"t{rows}", 16, rows) for rows in (2**23, 2**14 + 1, 2**14)],
    "tiny_by_work": [table(f"t{i}", 16, 10 if i else 10**6) for i in range(30)],
    # With little memory, these two need the planner's later attempts.
    "largest_first": [
        table("a", 64, 5, ids_per_bag=30),
        table("b", 64, 2),
        table("c", 16, 6, ids_per_bag=30),
    ],
    "widest_first": [
        table("a", 64, 1, ids_per_bag=30),
        table("b", 16, 6),
        table("c", 16, 5, ids_per_bag=30, sharding="table_wise"),
    ],
    "hot": [table("hot", 32, 10**5, ids_per_bag=300), *_varied(6, 10**6)],
    "dtypes": _varied(12, 10**7, dtype=_DTYPES),
    "hints": _varied(12, 10**6, sharding=_HINTS),
    "id_policies": _varied(11, 10**7, ids=_POLICIES, dtype=_DTYPES),
    "poolings": [
        *_varied(7, 10**6, pooling=("sum", "none", "mean")),
        table("scored", 24, 400_000, is_weighted=True, ids_per_bag=12),
        table("shared", 48, 90_000, feature_names=["a", "b", "t0"], ids_per_bag=3),
    ],
    "tight_packing": [
        table(f"t{i}", 16, size * 10**5, sharding="table_wise")
        for i, size in enumerate((5, 5, 4, 4, 3, 3, 3, 3))
    ],
    "past_int32": [
        table("longest_piece", 4, 2**31 - 1),
        table("one_more", 4, 2**31, dtype="int8"),
        table("huge", 16, 2**34 + 7, dtype="int4"),
        table("small", 8, 100),
    ],
    "zch_past_int32": [table("zch", 4, 2**31, ids="zch")],
    "too_long": [table("endless", 4, 2**40 + 1)],
    "traffic": [
        table("skewed", 64, 10**6),
        table("one_hot_row", 16, 50_000),
        table("wrapped", 32, 300_007, ids="modulo_unsigned"),
        table("skipping", 16, 1000, ids="skip", pooling="none"),
        table("zch", 8, 20_000, ids="zch"),
        table("unseen", 16, 200_000, ids_per_bag=4),
    ],
    "hot_traffic": [table("skewed", 64, 10**6, feature_names=["skewed", "one_hot_row"])],
    "mild_traffic": [table("mild", 16, 10**6)],
}
_SAMPLE = _sample(
    skewed=[i**4 // 8100 for i in range(300)],
    one_hot_row=[7 if i % 3 else i * 499 for i in range(100)],
    wrapped=[-(i**3) for i in range(62)],
    skipping=[i * i - 50 for i in range(44)],
    mild=[*range(0, 10**6, 1000), *range(500, 320_000, 10_000)],
    zch=[2**40 + i for i in range(11)],
)


def model_arguments(name, folder):
    """Saves the model's config, and for `*traffic` its sample, as `shardbag plan` reads them."""
    config, sample = MODELS[name], folder / "sample.json"
    if isinstance(config, list):
        config = folder / f"{name}.json"
        config.write_text(json.dumps({"tables": MODELS[name]}))
    if not name.endswith("traffic"):
        return [config]
    sample.write_text(json.dumps(_SAMPLE))
    return [config, f"--requests={sample}"]


def plan(model, options):
    """What `shardbag plan --json` prints, or None if it refuses."""
    try:
        return json.loads(user.run("plan", *model, *options.split(), "--json"))
    except shardbag.Error:
        return None


def plan_ids(model, cases):
    return {options: (plan(model, options) or {"id": "refused"})["id"] for options in cases}
