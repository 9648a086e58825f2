"""Split, the wire, the shard's checks, FBGEMM and merge, against TorchRec, with no network."""

from itertools import groupby, pairwise

import numpy as np
import pytest
import torch

from shardbag.messages.pools import decode_bags, decode_blocks, encode_pool_request
from shardbag.model.model import Model
from shardbag.model.plan import Piece, Plan
from shardbag.model.schema import Schema, Table
from shardbag.planner.planner import make_plan
from shardbag.request.features import make_request
from shardbag.request.request import Options
from shardbag.routing.merge import merge
from shardbag.routing.prepare import prepare
from shardbag.routing.route import Route
from shardbag.routing.split import split
from shardbag.store.directory import ModelDirectory
from shardbag.v1.shards_pb2 import PoolRequest
from shardbag_shards.kernels import choose
from shardbag_shards.server import chunks, workers
from shardbag_shards.server.validation import check_bags
from shardbag_shards.versions.loaded_version import Hardware, load
from tests.support.models import Reference
from tests.support.pooling import pool_as_a_shard
from tests.support.torchrec_reference import pool_with_torchrec


def random_tables(random):
    tables = []
    for number in range(random.integers(1, 7)):
        features = random.choice(list("abcdefgh"), random.integers(1, 4), replace=False).tolist()
        is_weighted = bool(random.random() < 0.3)
        table = Table(
            f"t{number}",
            int(random.choice([1, 2, 9, 40])),
            int(random.choice([1, 3, 4, 4, 16, 17])),
            tuple(features),
            "sum" if is_weighted else str(random.choice(["sum", "mean"])),
            is_weighted,
            str(random.choice(["fp32", "fp16", "int8", "int4"])),
            str(random.choice(["auto", "table_wise", "row_wise", "data_parallel"])),
        )
        tables.append(table)
    return tables


def random_plan(random, schema, num_shards):
    """Any valid plan, also ones that the planner would never make."""
    pieces = []
    for table in schema.tables:
        rows = table.num_embeddings
        if random.random() < 0.5:
            cuts = sorted({0, rows, *random.integers(rows, size=4).tolist()})
            pieces += [
                Piece(table.name, *cut, int(random.integers(num_shards))) for cut in pairwise(cuts)
            ]
        else:
            shards = set(random.integers(num_shards, size=random.integers(1, 4)).tolist())
            pieces += [Piece(table.name, 0, rows, shard) for shard in sorted(shards)]
    plan = Plan(num_shards, tuple(pieces[i] for i in random.permutation(len(pieces))))
    plan.check(schema)
    return plan


def look_up(model, shards, request, turn):
    route = Route(
        model.schema, model.plan, request.signature(), frozenset(range(len(shards))), turn
    )
    blocks, prepared = [], prepare(route, request)
    for slot, group in groupby(split(route, prepared), lambda work: work.kernel_call.shard):
        work, shard = list(group), shards[slot]
        message = PoolRequest.FromString(encode_pool_request(model, slot, work))
        is_for_gpu = shard.pooler.uses_gpu
        checked = [check_bags(decode_bags(b), shard.locator, is_for_gpu) for b in message.bags]
        data = pool_as_a_shard(shard, checked)
        blocks += decode_blocks(work, memoryview(b"".join(data)))
    return route, merge(route, prepared, blocks, 1, []).values


@pytest.fixture
def random(seed, monkeypatch):
    if seed % 3 == 0:  # Makes these small requests take the path of large ones.
        monkeypatch.setattr(workers, "INLINE_BYTES", 0)
        monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)
    return np.random.default_rng(seed)


@pytest.mark.parametrize("seed", range(120))
def test_any_schema_plan_and_request_gives_what_torchrec_gives(seed, random, tmp_path):
    reference = Reference(random_tables(random), seed=seed)
    schema, count = reference.schema, int(random.integers(1, 5))
    plan = random_plan(random, schema, count) if seed % 2 else make_plan(schema, count)
    compare_with_torchrec(reference, plan, random, tmp_path)


@pytest.mark.parametrize("seed", range(120, 130))
def test_so_do_shards_that_take_turns_at_the_columns(seed, random, tmp_path):
    dims = random.choice([1, 3, 4, 17], 2).tolist()
    tables = [
        Table(f"t{n}", 9, dims[n % 2], (f"f{n}",), str(random.choice(["sum", "mean"])))
        for n in range(16)
    ]
    plan = Plan(2, tuple(Piece(t.name, 0, 9, n % 2) for n, t in enumerate(tables)))
    compare_with_torchrec(Reference(tables, seed=seed), plan, random, tmp_path)


@pytest.mark.parametrize("seed", range(130, 178))
def test_so_does_the_gpu_path_with_all_of_the_rows_or_some(seed, random, tmp_path, monkeypatch):
    monkeypatch.setattr(choose, "choose_gpu", lambda *_: torch.device("cpu"))
    reference = Reference(random_tables(random), seed=seed)
    plan = random_plan(random, reference.schema, int(random.integers(1, 3)))
    hardware = Hardware(gpu_memory=1500 if seed % 2 else None)
    compare_with_torchrec(reference, plan, random, tmp_path, hardware)


def compare_with_torchrec(reference, plan, random, tmp_path, hardware=None):
    hardware = hardware or Hardware("cpu")
    schema, count = reference.schema, plan.num_shards
    directory = ModelDirectory(reference.write(tmp_path / "model"))
    model = Model("id", "model", 1, "uid", schema, plan)
    shards = [load(directory, directory.newest(), model, i, hardware) for i in range(count)]

    for turn in range(4):
        keys = random.permutation(list(schema.tables_of)).tolist()
        keys = keys[: random.integers(1, len(keys) + 1)] if turn % 2 else keys
        size, longest = int(random.choice([1, 2, 9])), int(random.choice([1, 3, 12]))
        features, weights = reference.request(random, size, keys, longest)
        expected = pool_with_torchrec(reference, features, weights)
        in_order = [
            expected[table.name, key]
            for table in sorted(schema.tables, key=lambda table: table.is_weighted)
            for key in table.feature_names
            if key in keys
        ]

        request = make_request(features, weights, None, Options())
        _, values = look_up(model, shards, request, turn)
        np.testing.assert_allclose(values, np.hstack(in_order), rtol=1e-5, atol=1e-5, strict=True)

        request = make_request(features, weights, None, Options(dtype="fp16"))
        _, halves = look_up(model, shards, request, turn)
        np.testing.assert_array_equal(halves, values.astype(np.float16), strict=True)


SCHEMA = Schema(
    (
        Table("a", 8, 4, ("a",), "sum"),
        Table("cut", 8, 4, ("cut",), "sum"),
        Table("copied", 8, 4, ("copied",), "sum"),
    )
)
PLAN = Plan(
    3,
    (
        *(Piece("a", 0, 8, 2), Piece("cut", 0, 4, 0), Piece("cut", 4, 8, 1)),
        *(Piece("copied", 0, 8, shard) for shard in range(3)),
    ),
)


def work_for(features, live=(0, 1, 2), turn=0):
    request = make_request(features, None, None, Options())
    route = Route(SCHEMA, PLAN, request.signature(), frozenset(live), turn)
    return split(route, prepare(route, request))


def shards_called(features, **options):
    return [work.kernel_call.shard for work in work_for(features, **options)]


def test_a_shard_with_nothing_to_do_is_not_called():
    assert shards_called({"a": [[]], "cut": [[5, 7]]}) == [1]


def test_row_wise_ids_go_to_their_range_as_local_rows():
    first, second = (work.bags for work in work_for({"cut": [[1, 5], [6]]}))
    assert (first.ids.tolist(), first.lengths.tolist()) == ([1], [1, 0])
    assert (second.ids.tolist(), second.lengths.tolist()) == ([1, 2], [1, 1])


def test_a_replicated_key_joins_a_shard_that_is_called_anyway():
    assert shards_called({"copied": [[1]], "a": [[1]]}) == [2]


def test_replicated_keys_alone_take_turns_among_live_shards():
    assert [shards_called({"copied": [[1]]}, live=(0, 2), turn=n) for n in (0, 1)] == [[0], [2]]
