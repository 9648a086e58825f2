"""A model that changes, and callers that compare each answer with the version that it names."""

import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks.gpu_check import reference
from benchmarks.gpu_check.part import Failed, wait_until
from shardbag import Client, JaggedBatch
from shardbag.model.schema import Dtype, Schema, Sharding, Table
from shardbag.store.arrays.update import publish_update
from shardbag.store.directory import ModelDirectory
from shardbag.store.prune import prune
from shardbag.store.write import write_model

# The batch size and the longest bag. The last is answered with stored rows.
_REQUESTS = ((1, 5), (37, 20), (300, 4), (1000, 1))
_ROWS_IN_AN_UPDATE = 200


def _table(name: str, rows: int, dim: int, dtype: Dtype, sharding: Sharding) -> Table:
    return Table(name, rows, dim, (name,), "sum", dtype=dtype, sharding=sharding)


class ChangingModel:
    """Every dtype and placement. Two tables have nearly all of `size`, in bytes."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self._random = path, np.random.default_rng(0)
        self.tables = (
            _table("wide", size // 768, 128, "fp32", "row_wise"),
            _table("half", size // 768, 128, "fp16", "row_wise"),
            _table("bytes", 5000, 60, "int8", "row_wise"),
            _table("nibbles", 3000, 24, "int4", "table_wise"),
            _table("copied", 50, 7, "fp32", "data_parallel"),
        )
        self.nbytes = sum(table.nbytes for table in self.tables)
        self.requests = [
            reference.random_request(self._random, self.tables, lengths)
            for size, longest in _REQUESTS
            for lengths in [self._random.integers(longest + 1, size=(len(self.tables), size))]
        ]
        self.expected: dict[int, list[np.ndarray]] = {}
        """For each version, the answer to each request."""
        self.swap()

    def swap(self) -> int:
        self._rows = {
            table.name: reference.whole_numbers(self._random, table, table.num_embeddings)
            for table in self.tables
        }
        self._expect_next()
        version = write_model(self.path, Schema(self.tables), self._rows).version
        prune(ModelDirectory(self.path), keep=3)
        return version

    def update(self) -> int:
        """It changes rows that the requests read, in every table."""
        update, read = {}, [request.by_table(len(self.tables)) for request in self.requests]
        for at, table in enumerate(self.tables):
            candidates = np.concatenate([by_table[at][0] for by_table in read])
            ids = np.unique(self._random.choice(candidates, _ROWS_IN_AN_UPDATE))
            self._rows[table.name][ids] = reference.whole_numbers(self._random, table, len(ids))
            update[table.name] = ids, self._rows[table.name][ids].astype(np.float32)
        self._expect_next()
        return publish_update(self.path, update)

    def _expect_next(self) -> None:
        answers = [reference.sums(self.tables, self._rows, request) for request in self.requests]
        self.expected[len(self.expected) + 1] = answers


class Traffic:
    """Callers, routed and direct, in fp32 and fp16, that send the model's requests in turn."""

    def __init__(self, model: ChangingModel, address: str, callers: int, pause: float) -> None:
        """`pause` follows each lookup. Shards load at a low priority, and need some idle time."""
        self._model, self._address, self._pause = model, address, pause
        self._answers = [Counter[int]() for _ in range(callers)]
        """Each caller's, by version."""
        self._stop = threading.Event()

    @property
    def answers(self) -> int:
        return sum(counts.total() for counts in self._answers)

    @contextmanager
    def running(self) -> Iterator["Traffic"]:
        """It fails if any lookup failed or was wrong."""
        with ThreadPoolExecutor(len(self._answers)) as threads:
            self._callers = [threads.submit(self._call, at) for at in range(len(self._answers))]
            try:
                self.reach(len(self._model.expected))
                yield self
            finally:
                self._stop.set()
        self._raise_any_error()

    def reach(self, version: int) -> None:
        """Until this version has answered every caller each request once more."""
        goals = [counts[version] + len(_REQUESTS) for counts in self._answers]

        def has_arrived() -> bool:
            self._raise_any_error()
            pairs = zip(self._answers, goals, strict=True)
            return all(counts[version] >= goal for counts, goal in pairs)

        wait_until(has_arrived, f"version {version} answers")

    def _raise_any_error(self) -> None:
        for caller in self._callers:
            if caller.done():
                caller.result()

    def _call(self, caller: int) -> None:
        keys, expected = reference.keys_of(self._model.tables), self._model.expected
        direct, dtype = bool(caller % 2), "fp16" if caller % 3 == 2 else "fp32"
        with Client(self._address, timeout=30, direct=direct, dtype=dtype, local_bytes=0) as client:
            for at, (values, lengths) in cycle(enumerate(self._model.requests)):
                if self._stop.wait(self._pause):
                    return
                pooled = client.lookup(JaggedBatch(keys, values=values, lengths=lengths))
                if pooled.version not in expected:
                    raise Failed(f"an answer names version {pooled.version}, which does not exist")
                right = expected[pooled.version][at].astype("f2" if dtype == "fp16" else "f4")
                what = f"an answer of version {pooled.version}"
                reference.require_equal(pooled.values, right, what)
                self._answers[caller][pooled.version] += 1
