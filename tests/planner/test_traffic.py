"""Measuring a sample of requests, and planning from it."""

import random
from dataclasses import replace

import numpy as np
import pytest

from shardbag import JaggedBatch
from shardbag.base.errors import InvalidModel, InvalidRequest
from shardbag.model.cost import expected_ids, expected_work
from shardbag.model.schema import Schema, Table
from shardbag.planner.planner import make_plan
from shardbag.planner.report import describe_plan
from shardbag.planner.traffic import with_traffic


def table(name, rows, dim=4, pooling="sum", **options):
    """At the default dim a row is 16 bytes."""
    return Table(name, rows, dim, (name,), pooling, **options)


def one_id_bags(**ids):
    return [JaggedBatch([key], values, np.ones(len(values), int)) for key, values in ids.items()]


def measured(one, ids):
    return with_traffic(Schema((one,)), one_id_bags(**{one.name: ids})).tables[0]


def skewed(rows, seed, count=20_000):
    """Half of the ids lie in the first 6% of the rows."""
    return (rows * np.random.default_rng(seed).random(count) ** 4).astype(int)


def shares(plan, **ids):
    """Each shard's share of these ids, counted."""
    counts = np.zeros(plan.num_shards)
    for piece in plan.pieces:
        rows = ids[piece.table]
        counts[piece.shard] += np.count_nonzero((rows >= piece.start) & (rows < piece.stop))
    return counts / counts.sum()


def per_shard(schema, plan, field):
    return [shard[field] for shard in describe_plan(schema, plan)["shards"]]


def test_ids_per_bag_is_the_mean_over_a_tables_features_and_batches():
    both = Table("t", 10, 4, ("a", "b"), "sum")
    unseen, empty = table("unseen", 10, ids_per_bag=7), table("empty", 10)
    batches = [
        JaggedBatch(["b", "a", "other"], [1, 2, 3, 4, 99], [3, 0, 0, 1, 1, 0]),
        JaggedBatch(["a", "empty"], [5, 6, 7, 8, 9, 0], [2, 2, 1, 1, 0, 0, 0, 0]),
    ]
    tables = with_traffic(Schema((both, unseen, empty)), batches).tables
    assert [t.ids_per_bag for t in tables] == [10 / 8, 7, 1 / 4]
    assert (tables[1], tables[2].traffic) == (unseen, ())


def test_traffic_is_compact_and_predicts_fresh_requests():
    rows = 10**9
    seen, fresh = measured(table("t", rows), skewed(rows, 1)), skewed(rows, 2)
    assert len(seen.traffic) <= 128
    for stop in (10**5, 10**7, 10**8, 9 * 10**8):
        assert expected_ids(seen, stop, 0) == pytest.approx(np.mean(fresh < stop), abs=0.015)


def test_a_small_sample_leaves_unseen_rows_most_of_the_traffic():
    assert expected_ids(measured(table("t", 1000), [3, 3, 4]), 500, 500) > 0.45
    assert 0 < expected_ids(measured(table("t", 1000), [3] * 100_000), 500, 500) < 0.001


@pytest.mark.parametrize(
    ("policy", "row", "ids_per_bag"),
    [("modulo", 97, 1), ("modulo_unsigned", 13, 1), ("skip", 5, 0.1)],
)
def test_raw_ids_count_at_their_rows(policy, row, ids_per_bag):
    seen = measured(table("t", 100, ids=policy), [-3] * 90_000 + [5] * 10_000)
    assert seen.ids_per_bag == ids_per_bag
    assert expected_ids(seen, 1, row) / ids_per_bag > 0.89


def test_a_zch_table_gets_only_its_bag_length():
    batch = JaggedBatch(["t"], [2**62, -5, 7], [3])
    [seen] = with_traffic(Schema((table("t", 4, ids="zch"),)), [batch]).tables
    assert (seen.ids_per_bag, seen.traffic) == (3, ())


def test_a_sample_of_another_model_is_refused():
    with pytest.raises(InvalidRequest, match="feature 't' the id 10, which is outside table 't'"):
        measured(table("t", 10), [1, 10])
    with pytest.raises(InvalidRequest, match=r"features \['x'\], and none of the model's: \['t'\]"):
        with_traffic(Schema((table("t", 10),)), one_id_bags(x=[1]))


@pytest.mark.parametrize("shards", [2, 3, 4, 7])
def test_with_room_each_shard_gets_one_range_and_an_even_share(shards):
    schema = Schema((measured(table("t", 100_000), skewed(100_000, 1)),))
    plan = make_plan(schema, shards, sharding="row_wise")
    assert len(plan.pieces) == shards
    assert shares(plan, t=skewed(100_000, 2)) == pytest.approx([1 / shards] * shards, abs=0.02)
    assert per_shard(schema, plan, "lookup_share") == pytest.approx([1 / shards] * shards, abs=0.01)


@pytest.mark.parametrize("shards", [2, 3, 4, 7])
def test_with_no_byte_to_spare_shards_get_hot_and_cold_ranges(shards):
    rows = 84_000_000
    schema = Schema((measured(table("t", rows), skewed(rows, 1)),))
    plan = make_plan(schema, shards, memory=16 * rows // shards)
    plan.check(schema)
    assert shards < len(plan.pieces) < 2 * shards
    assert per_shard(schema, plan, "bytes") == [16 * rows // shards] * shards
    assert shares(plan, t=skewed(rows, 2)) == pytest.approx([1 / shards] * shards, abs=0.025)


def test_the_hottest_rows_of_several_tables_go_to_different_shards():
    ids = np.concatenate([np.zeros(6000, int), np.arange(4000)])
    tables = tuple(measured(table(name, 4000), ids) for name in "abcd")
    plan = make_plan(Schema(tables), 4, sharding="row_wise")
    assert shares(plan, **dict.fromkeys("abcd", ids)) == pytest.approx([0.25] * 4, abs=0.01)


def test_a_table_whose_load_is_one_row_is_not_cut():
    hot = table("t", 1000, ids_per_bag=100)
    assert len(make_plan(Schema((hot,)), 4).pieces) == 4
    assert len(make_plan(Schema((replace(hot, traffic=((1, 0.9),)),)), 4).pieces) == 1


def test_any_traffic_gives_a_whole_plan_within_one_spare_row_a_shard():
    rng = random.Random(1)
    for seed in range(100):
        tables = []
        for name in "abcde"[: rng.randint(1, 5)]:
            rows, sharding = int(10 ** rng.uniform(0, 10)), rng.choice(["auto", "row_wise"])
            ids = np.random.default_rng(seed).zipf(rng.uniform(1.05, 3), rng.choice([1, 50, 3000]))
            ids = (ids % rows + rng.randrange(rows)) % rows
            tables.append(measured(table(name, rows, rng.choice([1, 17]), sharding=sharding), ids))
        schema, shards = Schema(tuple(tables)), rng.randint(1, 9)
        make_plan(schema, shards).check(schema)
        memory = -(-sum(t.nbytes for t in tables) // shards) + max(t.row_bytes for t in tables)
        plan = make_plan(schema, shards, memory=memory)
        plan.check(schema)
        assert max(per_shard(schema, plan, "bytes")) <= memory


def test_a_plan_from_traffic_is_the_same_on_every_machine():
    # Shards of two releases can serve together only while these cuts stay the same.
    schema = Schema((table("t", 100, sharding="row_wise", traffic=((20, 1.0),)),))

    def cuts(memory):
        return [(p.start, p.stop, p.shard) for p in make_plan(schema, 2, memory=memory).pieces]

    assert cuts(1600) == [(0, 10, 0), (10, 100, 1)]
    assert cuts(800) == [(0, 10, 0), (60, 100, 0), (10, 60, 1)]


@pytest.mark.parametrize(
    "traffic", [((5, 0.5), (4, 0.6)), ((4, 0.6), (5, 0.5)), ((11, 0.5),), ((5, float("nan")),)]
)
def test_traffic_that_does_not_rise_is_refused(traffic):
    with pytest.raises(
        InvalidModel, match=r"'t': its traffic must rise from \(0, 0\) to \(10, 1\)"
    ):
        make_plan(Schema((table("t", 10, traffic=traffic),)), 2)


@pytest.mark.parametrize("sharding", ["auto", "table_wise", "row_wise"])
def test_a_zch_table_is_never_cut_and_its_map_counts(sharding):
    schema = Schema((table("z", 1000, ids="zch", ids_per_bag=500),))
    plan = make_plan(schema, 2, sharding=sharding, memory=32_000)
    assert per_shard(schema, plan, "bytes") == [32_000, 0]
    with pytest.raises(InvalidModel, match=r"ZCH table 'z' takes 31.2 KiB on one") as refusal:
        make_plan(schema, 2, sharding=sharding, memory=31_999)
    assert "row_wise" not in str(refusal.value)


def test_other_tables_are_cut_around_a_zch_table():
    schema = Schema((table("z", 100, ids="zch"), table("t", 400)))
    plan = make_plan(schema, 2, memory=4800)
    assert [(p.table, p.rows) for p in plan.pieces] == [("z", 100), ("t", 100), ("t", 300)]


def test_a_sequence_table_pays_for_a_row_per_id_and_cutting_divides_that():
    sequence = table("s", 1000, 128, "none", ids_per_bag=10)
    assert expected_work(sequence, 1000) == 10 * expected_work(table("t", 1000, 128), 1000)
    assert expected_work(sequence, 1000) == 4 * expected_work(sequence, 250)
    assert len(make_plan(Schema((sequence,)), 4).pieces) == 4
