"""The planner's rules, and what holds for every plan."""

import math
import random
import re
from dataclasses import replace

import pytest

from shardbag.base.errors import InvalidModel
from shardbag.base.sizes import parse_bytes
from shardbag.model.plan import MAX_PIECE_ROWS, Piece
from shardbag.model.schema import Schema, Table
from shardbag.planner.planner import make_plan
from shardbag.planner.report import describe_plan

GIB = 2**30
SHARDINGS = ["auto", "table_wise", "row_wise", "data_parallel"]
DLRM_ROWS = [40_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40_000_000, 3067956, 405282]
DLRM_ROWS += [10, 2209, 11938, 155, 4, 976, 14, *[40_000_000] * 3, 590152, 12973, 108, 36]
DLRM_IDS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]


def table(name, rows, dim=4, **options):
    """At the default dim a row is 16 bytes."""
    return Table(name, rows, dim, (name,), "sum", **options)


def model(*rows, **options):
    return Schema(tuple(table(f"t{i}", count, **options) for i, count in enumerate(rows)))


def dlrm(cap=math.inf, dtype="fp32"):
    shapes = enumerate(zip(DLRM_ROWS, DLRM_IDS, strict=True))
    tables = (table(f"t{i}", min(n, cap), 128, dtype=dtype, ids_per_bag=k) for i, (n, k) in shapes)
    return Schema(tuple(tables))


def random_model(rng, shardings):
    tables = (
        table(
            f"t{i}",
            int(10 ** rng.uniform(0, rng.choice([1, 4, 8]))),
            rng.choice([1, 3, 16, 17, 128]),
            dtype=rng.choice(["fp32", "fp16", "int8", "int4"]),
            sharding=rng.choice(shardings),
            ids_per_bag=rng.choice([0.1, 1, 1, 20, 500]),
        )
        for i in range(rng.randint(1, 12))
    )
    return Schema(tuple(tables))


def per_shard(schema, plan, field):
    return [shard[field] for shard in describe_plan(schema, plan)["shards"]]


def placed(schema, plan, sharding):
    return [t.name for t in schema.tables if plan.tables[t.name].sharding == sharding]


def assert_fits(schema, num_shards, memory, sharding="auto"):
    plan = make_plan(schema, num_shards, memory=memory, sharding=sharding)
    plan.check(schema)
    assert max(per_shard(schema, plan, "bytes")) <= memory
    return plan


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_every_plan_covers_its_model_and_obeys_the_stated_sharding(sharding):
    rng = random.Random(1)
    for _ in range(100):
        schema, shards = random_model(rng, ["auto", "auto", *SHARDINGS]), rng.randint(1, 9)
        plan = make_plan(schema, shards, sharding=sharding)
        plan.check(schema)
        for t in schema.tables:
            rows = [piece.rows for piece in plan.tables[t.name].pieces]
            match sharding if t.sharding == "auto" else t.sharding:
                case "table_wise":
                    assert rows == [t.num_embeddings]
                case "data_parallel":
                    assert rows == [t.num_embeddings] * shards
                case "row_wise":
                    assert sum(rows) == t.num_embeddings


def test_auto_fits_any_model_with_one_row_to_spare_on_each_shard():
    rng = random.Random(2)
    for _ in range(200):
        schema, shards = random_model(rng, ["auto", "auto", "row_wise"]), rng.randint(1, 9)
        share = -(-sum(t.nbytes for t in schema.tables) // shards)
        assert_fits(schema, shards, share + max(t.row_bytes for t in schema.tables))


@pytest.mark.parametrize("sharding", ["auto", "table_wise"])
def test_an_exact_packing_of_whole_tables_is_found(sharding):
    rng = random.Random(3)
    for _ in range(100):
        shards, rows = rng.randint(2, 4), []
        for _ in range(shards):
            first, second = sorted(rng.sample(range(1, 1000), 2))
            rows += [first, second - first, 1000 - second]
        assert_fits(model(*rows), shards, 16_000, sharding)


def test_without_a_limit_no_shard_holds_much_more_than_an_even_share():
    rng = random.Random(4)
    for _ in range(100):
        schema, shards = random_model(rng, ["auto"]), rng.randint(1, 9)
        share = sum(t.nbytes for t in schema.tables) / shards
        fullest = max(per_shard(schema, make_plan(schema, shards), "bytes"))
        assert fullest <= max(1.25 * share + 2, 64 * 2**20)


def test_every_remedy_is_enough_alone():
    rng, tried = random.Random(5), set()
    for _ in range(150):
        schema, shards = random_model(rng, ["auto", "auto", *SHARDINGS]), rng.randint(1, 5)
        memory = int(sum(t.nbytes for t in schema.tables) / shards * rng.uniform(0.3, 0.99))
        with pytest.raises(InvalidModel) as refusal:
            make_plan(schema, shards, memory=memory)
        message = str(refusal.value)
        assert_fits(schema, shards, parse_bytes(re.search(r"each shard (\S+ \w+)", message)[1]))
        if found := re.search(r"use (\d+) shards", message):
            tried.add("shards")
            assert_fits(schema, int(found[1]), memory)
        if found := re.search(r"tables as (\w+)", message):
            tried.add("dtype")
            pairs = ((t, replace(t, dtype=found[1])) for t in schema.tables)
            smaller = tuple(min(pair, key=lambda t: t.nbytes) for pair in pairs)
            assert_fits(Schema(smaller), shards, memory)
    assert tried == {"shards", "dtype"}


def test_the_plan_is_the_same_on_every_machine():
    # Shards of two releases can serve together only while these ids stay the same.
    assert make_plan(dlrm(), 8).id == "5fa1bdc080ca0aa9"
    assert make_plan(dlrm(), 4, memory=25 * GIB).id == "d276d86a39104a31"


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_no_tables(sharding):
    plan = make_plan(Schema(()), 3, sharding=sharding, memory=0)
    assert plan.by_shard == [[], [], []]
    assert per_shard(Schema(()), plan, "lookup_share") == [0, 0, 0]


def test_row_wise_parts_differ_by_at_most_one_row():
    plan = make_plan(model(9), 4, sharding="row_wise")
    assert [(p.start, p.stop) for p in plan.pieces] == [(0, 3), (3, 5), (5, 7), (7, 9)]
    assert [p.shard for p in plan.pieces] == [0, 1, 2, 3]


def test_tables_with_fewer_rows_than_shards_do_not_pile_up():
    plan = make_plan(model(2, 2, 1, 3), 8, sharding="row_wise")
    assert [[piece.rows for piece in held] for held in plan.by_shard] == [[1]] * 8


def test_small_dlrm_on_two_shards_is_balanced_without_a_cut():
    schema = dlrm(200_000, "int8")
    plan = make_plan(schema, 2)
    assert placed(schema, plan, "row_wise") == []
    assert placed(schema, plan, "data_parallel") == [
        t.name for t in schema.tables if t.nbytes <= 2**20
    ]
    assert per_shard(schema, plan, "work_share") == pytest.approx([0.5, 0.5], abs=0.03)


def test_a_hot_table_is_cut_once_it_would_be_the_bottleneck():
    schema = dlrm(200_000, "int8")
    assert placed(schema, make_plan(schema, 4), "row_wise") == []
    assert placed(schema, make_plan(schema, 8), "row_wise") == ["t20"]


def test_a_table_whose_work_is_mostly_its_reply_is_not_cut():
    assert make_plan(model(1000, dim=128), 4).pieces == (Piece("t0", 0, 1000, 0),)


def test_stated_memory_says_what_is_too_large():
    schema = model(10 * GIB // 512, dim=128)
    assert per_shard(schema, make_plan(schema, 2, memory=10 * GIB), "bytes") == [10 * GIB, 0]
    assert per_shard(schema, make_plan(schema, 2, memory=9 * GIB), "bytes") == [5 * GIB] * 2
    assert per_shard(schema, make_plan(schema, 2), "bytes") == [5 * GIB] * 2


def test_tables_are_rearranged_before_one_is_cut():
    schema = model(300, 300, 200, 200, 200)
    assert placed(schema, assert_fits(schema, 2, 600 * 16), "row_wise") == []


def test_replicas_give_way_when_memory_is_short():
    schema = model(1000, 990, 10)
    assert placed(schema, assert_fits(schema, 2, 1010 * 16), "data_parallel") == ["t2"]
    assert placed(schema, assert_fits(schema, 2, 1000 * 16), "data_parallel") == []


def test_many_tiny_tables_leave_no_shard_idle():
    schema = model(100_000, *[2] * 50)
    assert min(per_shard(schema, make_plan(schema, 4), "work_share")) > 0.2


def test_a_tight_fit_still_shares_the_work():
    plan = assert_fits(dlrm(), 4, 25 * GIB)
    assert max(per_shard(dlrm(), plan, "work_share")) < 0.42


@pytest.mark.parametrize("sharding", ["auto", "table_wise", "row_wise"])
def test_rows_past_int32_become_several_pieces(sharding):
    plan = make_plan(model(MAX_PIECE_ROWS + 5), 1, sharding=sharding)
    assert [piece.rows for piece in plan.pieces] == [MAX_PIECE_ROWS, 5]


def test_thousands_of_tables_are_balanced():
    rng = random.Random(6)
    tables = (
        table(f"t{i}", int(10 ** rng.uniform(1, 7)), 64, ids_per_bag=rng.randint(1, 30))
        for i in range(2000)
    )
    schema = Schema(tuple(tables))
    plan = make_plan(schema, 64)
    for field in ("bytes", "work_share"):
        amounts = per_shard(schema, plan, field)
        assert max(amounts) < 1.1 * sum(amounts) / 64


def test_a_model_that_does_not_fit_gets_the_numbers():
    with pytest.raises(InvalidModel) as refusal:
        make_plan(dlrm(), 2, memory=40 * GIB)
    assert str(refusal.value) == (
        "the model does not fit: it needs 97.4 GiB (104,542,509,056 bytes), and 80.0 GiB "
        "(85,899,345,920 bytes) are available as 2 x 40.0 GiB. Remedies: give each shard "
        "48.7 GiB; or use 3 shards; or store the tables as fp16, which needs 48.7 GiB"
    )


def test_a_table_that_may_not_be_cut_is_named():
    with pytest.raises(InvalidModel) as refusal:
        make_plan(dlrm(), 8, sharding="table_wise", memory=16 * GIB)
    message = str(refusal.value)
    assert "table_wise table 't0' takes 19.1 GiB on one" in message
    assert message.endswith("use row_wise for 't0', 't9', 't19' and the next 2 in size")
    assert "shards" not in message


@pytest.mark.parametrize(
    ("schema", "shards", "options", "message"),
    [
        (model(5), 0, {}, "shards must be 1 to 4096, not 0"),
        (model(5), 10**9, {}, "shards must be 1 to 4096"),
        (model(5), 1, {"sharding": "column_wise"}, "sharding is 'column_wise'"),
        (model(5), 1, {"memory": -1}, "cannot be -1 bytes"),
        (model(5), 1, {"memory": 0}, "give each shard 80 B"),
        (model(5, ids_per_bag=math.nan), 1, {}, "'t0': ids_per_bag is nan"),
        (model(2**62), 1, {}, "'t0' has 4611686018427387904 rows"),
        (model(2**31), 2, {"sharding": "data_parallel"}, "a table can have 2147483647"),
    ],
)
def test_bad_arguments_are_named(schema, shards, options, message):
    with pytest.raises(InvalidModel, match=message):
        make_plan(schema, shards, **options)


def test_the_report_follows_ids_to_the_shard_that_gets_them():
    whole = table("whole", 10, ids_per_bag=5, sharding="table_wise")
    cut = table("cut", 8, ids_per_bag=4, sharding="row_wise")
    schema = Schema((whole, cut, table("copied", 1, sharding="data_parallel")))
    plan = make_plan(schema, 2)
    assert per_shard(schema, plan, "bytes") == [15 * 16, 5 * 16]
    assert per_shard(schema, plan, "lookup_share") == [0.7, 0.3]
