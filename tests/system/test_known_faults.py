"""Faults that similar systems have had. Every column of row i holds i + 1."""

import asyncio
import json

import grpc
import numpy as np
import pytest
import torch
from torchrec import KeyedJaggedTensor

from shardbag import AsyncClient, Client, InvalidRequest, JaggedBatch
from shardbag.model.schema import Schema, Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import chunk_ranges, pack_rows
from shardbag.v1.embeddings_pb2 import LookupRequest
from tests.support.cluster import Cluster, shard
from tests.support.models import Reference, counting_rows
from tests.support.raw import unary_lookup


def test_a_mean_across_shards_is_divided_once(client):
    np.testing.assert_allclose(client.lookup({"mean": [[0, 1, 3]]}).values, [[7 / 3] * 2], 1e-7)


def test_the_same_ids_with_other_lengths_are_pooled_afresh(client):
    ids = np.array([0, 1, 2])
    for lengths, expected in ([2, 1], [3, 3]), ([1, 2], [1, 5]):
        assert client.lookup(JaggedBatch(["sum"], ids, lengths)).values[:, 0].tolist() == expected


def test_odd_dims_keep_their_width_in_every_dtype(tmp_path, mode):
    tables = [
        Table(f"{dtype}_{dim}", 6, dim, (f"{dtype}_{dim}",), "sum", dtype=dtype)
        for dtype in ("fp32", "fp16", "int8", "int4")
        for dim in (1, 3, 17)
    ]
    directory = Reference(tables, counting_rows).write(tmp_path / "m")
    with Cluster(directory, 2, "--sharding=table_wise") as up, Client(up.address, **mode) as client:
        pooled = client.lookup({table.name: [[0, 5], [2]] for table in tables})
    assert pooled.dims == [1, 3, 17] * 4
    assert pooled.values.tolist() == [[7] * 84, [3] * 84]


def test_ids_past_the_end_of_uneven_row_ranges_are_refused(tmp_path, mode):
    directory = Reference([Table("t", 10, 2, ("f",), "sum")], counting_rows).write(tmp_path / "m")
    with Cluster(directory, 4, "--sharding=row_wise") as up, Client(up.address, **mode) as client:
        for bad in (10, 12, -1, 2**32 + 1):
            with pytest.raises(InvalidRequest, match=f"'f': id {bad} .* has 10 rows"):
                client.lookup({"f": [[bad]]})
        every_row = client.lookup({"f": [[row] for row in range(10)]})
    assert every_row.values[:, 0].tolist() == list(range(1, 11))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([1, 1, 0, 0, 0], "5 lengths do not fit 2 keys"), ([1, 1, 1, 0], "sum to 3, but there are 2")],
)
def test_sizes_that_disagree_are_refused_by_the_router(cluster, lengths, message):
    tensor = {"keys": ["sum", "mean"], "lengths": np.int32(lengths).tobytes(), "values": bytes(16)}
    with pytest.raises(grpc.RpcError, match=message) as caught:
        unary_lookup(cluster.address, LookupRequest(batch_size=2, features=[tensor]))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_bad_request_fails_alone_in_its_batch(cluster, mode):
    batches = [JaggedBatch(["big"], [row, row], [2]) for row in range(20)]
    batches[3].lengths[0] = 3
    batches[7].values[1] = 1000

    async def together():
        async with AsyncClient(cluster.address, **mode) as client:
            return await asyncio.gather(*map(client.lookup, batches), return_exceptions=True)

    answers = asyncio.run(together())
    assert "sum to 3, but there are 2 ids" in str(answers[3])
    assert "id 1000 (sample 0)" in str(answers[7])
    for row in set(range(20)) - {3, 7}:
        assert answers[row].values.tolist() == [[2 * (row + 1)] * 3]


def test_a_variable_batch_is_never_read_as_a_uniform_one(client, cluster):
    kjt = KeyedJaggedTensor(
        ["sum", "mean"],
        torch.tensor([0, 1, 2, 3]),
        lengths=torch.ones(4, dtype=torch.int32),
        stride_per_key_per_rank=[[1], [3]],
        inverse_indices=(["sum", "mean"], torch.tensor([[0, 0, 0], [0, 1, 2]])),
    )
    assert client.lookup(kjt).values.tolist() == [[1, 1, 2, 2], [1, 1, 3, 3], [1, 1, 4, 4]]
    with pytest.raises(InvalidRequest, match="'sum' has 1 bags for a batch of 3, and no inverse"):
        client.lookup(JaggedBatch(kjt.keys(), [0] * 4, [1] * 4, batch_size_per_key=[1, 3]))

    tensor = {"keys": ["sum", "mean"], "batch_size_per_key": [1, 3]}
    tensor |= {"values": np.arange(4).tobytes(), "lengths": np.ones(4, "i4").tobytes()}
    response = unary_lookup(cluster.address, LookupRequest(batch_size=2, features=[tensor]))
    assert [(group.batch_size, group.outputs) for group in response.groups] == [(1, [0]), (3, [1])]
    assert np.frombuffer(response.values, "f4").tolist() == [1, 1, 2, 2, 3, 3, 4, 4]


def test_the_last_row_of_a_table_of_more_than_two_billion_elements(tmp_path):
    table = Table("huge", 2**21 + 1, 1024, ("huge",), "sum", dtype="int4")
    assert table.num_embeddings * table.embedding_dim > 2**31

    def rows(table):
        for start, stop in chunk_ranges(table):
            chunk = np.zeros((stop - start, table.row_bytes), np.uint8)
            if stop == table.num_embeddings:
                chunk[-1] = pack_rows(np.full((1, 1024), 7, np.float32), "int4")
            yield chunk

    ModelDirectory(tmp_path / "m").publish(Schema((table,)), rows)
    try:
        with Cluster(tmp_path / "m", 1) as cluster, Client(cluster.address) as client:
            pooled = client.lookup({"huge": [[2**21], [0], [2**21 - 1]]})
    finally:
        next(tmp_path.glob("m/1/rows-*")).unlink()
    assert pooled.values.tolist() == [[7] * 1024, [0] * 1024, [0] * 1024]


@pytest.fixture(scope="module")
def limited(counting_dir):
    limits = ["--max-batch-size=50", "--max-keys=3", "--max-ids=100", "--max-reply-bytes=600"]
    with Cluster(counting_dir, 1, router_arguments=[*limits, "--max-request-bytes=2000"]) as up:
        yield up


@pytest.mark.parametrize(
    ("at", "over", "message"),
    [
        ({"sum": [[0]] * 50}, {"sum": [[0]] * 51}, r"51 samples; the limit is 50 \(--max-batch"),
        ({"sum": [[0] * 100]}, {"sum": [[0] * 101]}, r"101 ids; the limit is 100 \(--max-ids"),
        (
            dict.fromkeys(["sum", "mean", "big"], [[0]]),  # noqa: RUF024
            dict.fromkeys(["sum", "mean", "big", "copied"], [[0]]),  # noqa: RUF024
            r"4 keys; the limit is 3 \(--max-keys",
        ),
        ({"shared": [[0]] * 25}, {"shared": [[0]] * 26}, r"624 bytes in its reply; .* 600 \("),
    ],
)
def test_a_request_at_a_limit_is_served_and_one_past_it_refused(
    limited, counting, mode, at, over, message
):
    with Client(limited.address, **mode) as client:
        counting.check(client.lookup(at), at)
        with pytest.raises(InvalidRequest, match=message):
            client.lookup(over)
        assert client.lookup({"sum": [[1]]}).values.tolist() == [[2, 2]]


def test_the_limit_on_request_bytes_holds_on_every_front(limited):
    def padded(size):  # with an unknown field
        message = LookupRequest(batch_size=1).SerializeToString()
        length = size - len(message) - 3
        return message + bytes([15 << 3 | 2, length & 127 | 128, length >> 7]) + bytes(length)

    assert unary_lookup(limited.address, padded(2000)).batch_size == 1
    with pytest.raises(grpc.RpcError, match="2001 bytes; the limit is 2000") as caught:
        unary_lookup(limited.address, padded(2001))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT

    assert limited.router.request("/v1/lookup", b"{}".ljust(2000))[0] == 200
    status, text = limited.router.request("/v1/lookup", b"{}".ljust(2001))
    assert status == 413 and "--max-request-bytes" in json.loads(text)["error"]

    with Client(limited.address) as client:
        with pytest.raises(InvalidRequest, match=r"the limit is 2000 .--max-request-bytes"):
            client.lookup(JaggedBatch(["sum"], np.zeros(20_000_000, "i4"), [20_000_000]))
        with pytest.raises(InvalidRequest, match="--max-batch-size"):
            client.lookup({}, batch_size=2**40)
        assert client.lookup({"sum": [[1]]}).values.tolist() == [[2, 2]]


def test_large_requests_and_replies_work_with_default_settings(tmp_path, mode):
    tables = [
        Table("whole", 100, 128, ("whole",), "sum", sharding="table_wise"),
        Table("cut", 100, 128, ("cut",), "sum", sharding="row_wise"),
    ]
    directory = Reference(tables, counting_rows).write(tmp_path / "m")
    random = np.random.default_rng(0)
    with Cluster(directory, 2) as cluster, Client(cluster.address, **mode) as client:
        for samples, per_bag in (6656, 1), (100, 3000), (40_000, 3):  # 6.8 MB; 600,000 ids; 41 MB
            ids = random.integers(100, size=(2, samples, per_bag))
            pooled = client.lookup({"whole": ids[0], "cut": ids[1]})
            expected = (ids + 1).sum(axis=2).T.repeat(128, axis=1)
            np.testing.assert_array_equal(pooled.values, expected)


def test_a_second_shard_on_one_port_exits_with_an_error(cluster, counting_dir):
    with shard(counting_dir, 0, 2, port=cluster.shards[0].port) as second:
        assert second.popen.wait(60) == 1
        assert second.log() == (
            f"error: cannot listen on {second.address}: Address already in use; "
            "choose another --port or --host\n"
        )
