"""The feature-store way: stored rows as values in Redis, one MGET a request, pooled in NumPy."""

import contextlib
import shutil
from collections.abc import Iterator

import numpy as np
import redis
from numpy.typing import NDArray

from benchmarks.keyed.model import KeyedModel, keys_of
from benchmarks.processes import HOST, BenchmarkError, Server, free_port, run_server
from benchmarks.system import Lookup
from shardbag.loadgen.workload import Arrays
from shardbag.model.schema import SCALE_AND_BIAS_BYTES

_NAME = np.dtype([("table", "u1"), ("key", "<i8")])
_ROWS_A_WRITE = 10_000


def launch() -> contextlib.AbstractContextManager[Server]:
    if not (program := shutil.which("redis-server")) or not redis.utils.HIREDIS_AVAILABLE:
        raise BenchmarkError("the redis peer needs Debian's redis-server, and redis[hiredis]")
    options = [
        "--bind",
        HOST,
        "--port",
        str(port := free_port()),
        "--save",
        "",
        "--appendonly",
        "no",
    ]
    return run_server([program, *options], port)


@contextlib.contextmanager
def connect(server: Server, model: KeyedModel) -> Iterator[Lookup]:
    """It writes the model first. The client blocks, since redis-py's asyncio one costs more CPU."""
    tables, dim = model.schema.tables, model.schema.tables[0].embedding_dim
    assert {(t.dtype, t.embedding_dim, t.pooling) for t in tables} == {("int8", dim, "sum")}
    with redis.Redis(HOST, server.port) as client:
        for number, table in enumerate(tables):
            rows = model.exact.stored_rows(table)[:, : SCALE_AND_BIAS_BYTES + dim]
            for start in range(0, len(rows), _ROWS_A_WRITE):
                ids = np.arange(start, min(start + _ROWS_A_WRITE, len(rows)))
                names = _names(number, keys_of(ids))
                client.mset(dict(zip(names, map(bytes, rows[ids]), strict=True)))

        async def lookup(request: Arrays) -> NDArray[np.float32]:
            lengths = request.lengths.reshape(len(tables), -1)
            names = _names(np.arange(len(tables)).repeat(lengths.sum(axis=1)), request.values)
            stored = np.frombuffer(b"".join(client.mget(names)), np.uint8).reshape(len(names), -1)
            return _pool(stored, lengths, dim)

        yield lookup


def _names(tables: int | NDArray[np.int64], keys: NDArray[np.int64]) -> list[bytes]:
    names = np.empty(len(keys), _NAME)
    names["table"], names["key"] = tables, keys
    return names.view(f"V{_NAME.itemsize}").tolist()


def _pool(stored: NDArray[np.uint8], lengths: NDArray[np.int32], dim: int) -> NDArray[np.float32]:
    """A table's bags have one length here, which allows NumPy's quickest way: a matrix product."""
    size, start = lengths.shape[1], 0
    sums = np.empty((size, len(lengths), dim), np.float32)
    for table, length in enumerate(lengths[:, 0].tolist()):
        rows = stored[start : (start := start + size * length)].reshape(size, length, -1)
        header = rows[:, :, :SCALE_AND_BIAS_BYTES].copy().view("<f2").astype(np.float32)
        codes = rows[:, :, SCALE_AND_BIAS_BYTES:].astype(np.float32)
        sums[:, table] = (header[:, None, :, 0] @ codes)[:, 0] + header[:, :, 1].sum(1)[:, None]
    return sums.reshape(size, -1)
