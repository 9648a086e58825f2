"""A model that changes, and lookups that are each compared with the version that they name."""

import copy
import shutil
import time
from contextlib import contextmanager
from functools import partial

import numpy as np

from shardbag import Client
from shardbag.model.schema import Schema, Table
from shardbag.store.arrays.update import publish_update
from shardbag.store.compact import compact
from shardbag.store.directory import ModelDirectory
from shardbag.store.lines import revert
from shardbag.store.write import write_model
from tests.support.callers import Callers
from tests.support.cluster import wait_until

ROWS = 64
TABLES = (
    Table("cut", ROWS, 4, ("cut",), "sum", sharding="row_wise"),
    Table("whole", ROWS, 3, ("whole",), "sum", dtype="fp16", sharding="table_wise"),
    Table("copied", ROWS, 2, ("copied",), "sum", sharding="data_parallel"),
)
# Every row is asked for, and each bag spans both halves of the table that is cut.
FEATURES = {table.name: [[row, ROWS - 1 - row] for row in range(ROWS // 2)] for table in TABLES}
QUICK = ("--poll-seconds=0.02", "--drain-delay-seconds=0")


def whole_numbers(random, count, table):
    """Sums of these are exact in any order and dtype."""
    return random.integers(-500, 500, (count, table.embedding_dim)).astype(np.float32)


def random_update(seed):
    """Changes every table, and both halves of each."""
    random, update = np.random.default_rng([1, seed]), {}
    for table in TABLES:
        ids = random.permutation(ROWS // 2)[:6] + np.tile([0, ROWS // 2], 3)
        update[table.name] = ids, whole_numbers(random, len(ids), table)
    return update


def publish_without_end(path):
    while True:
        publish_update(path, random_update(ModelDirectory(path).wanted().version + 1))
        time.sleep(0.005)


class History:
    """Publishes versions, and remembers what each must answer."""

    def __init__(self, path, ballast_bytes=0, seed=0):
        self.path, self.directory = path, ModelDirectory(path)
        self.expected, self.newest, self.seed = {}, 0, seed
        self._earlier_rows = {}
        self._tables = TABLES
        if ballast_bytes:
            self.add_ballast(ballast_bytes)
        self.swap()

    def add_ballast(self, size):
        """Later imports have a table of this size too, which no lookup reads."""
        ballast = Table("ballast", size // 512, 128, ("b",), "sum", sharding="row_wise")
        self._tables = (*TABLES, ballast)

    def swap(self, path=None):
        random = np.random.default_rng([2 * self.seed, self.newest])
        rows = {table.name: whole_numbers(random, ROWS, table) for table in TABLES}
        for table in self._tables[len(TABLES) :]:
            rows[table.name] = np.ones((table.num_embeddings, table.embedding_dim), np.float32)
        self._rows = rows
        self._remember()
        assert write_model(path or self.path, Schema(self._tables), rows).version == self.newest
        return self.newest

    def update(self, only=None):
        assert publish_update(self.path, self.expect_update(only)) == self.newest
        return self.newest

    def expect_update(self, only=None):
        """For the next version, whoever publishes it. It changes every table, or `only` one."""
        update = random_update(self.newest + 1)
        update = {only: update[only]} if only else update
        for name, (ids, rows) in update.items():
            self._rows[name][ids] = rows
        self._remember()
        return update

    def compact(self):
        self._remember()
        assert compact(self.directory).version == self.newest
        return self.newest

    def revert(self, version):
        self._rows |= copy.deepcopy(self._earlier_rows[version])
        self._remember()
        assert revert(self.directory, version).version == self.newest
        return self.newest

    def copy_to(self, path):
        """A copy of the folder, which has the same ids, and goes its own way from here."""
        twin = copy.deepcopy(self, {id(self.directory): None})
        twin.path, twin.directory = shutil.copytree(self.path, path), ModelDirectory(path)
        return twin

    def _remember(self):
        self.newest += 1
        self._earlier_rows[self.newest] = {name: self._rows[name].copy() for name in FEATURES}
        sums = [self._rows[name][np.array(bags)].sum(axis=1) for name, bags in FEATURES.items()]
        self.expected[self.newest] = np.hstack(sums)

    def check(self, client, **options):
        """One lookup. Returns the version that it names."""
        pooled = client.lookup(FEATURES, **options)
        np.testing.assert_array_equal(pooled.values, self.expected[pooled.version])
        return pooled.version

    @contextmanager
    def damaged(self, publish, table="cut"):
        """The next version arrives with a wrong bit in this table, which is mended at the end."""
        real, self.path = self.path, self.path.with_name(f"staging-{self.newest}")
        shutil.copytree(real, self.path)
        version = publish()
        manifest, staged, self.path = ModelDirectory(self.path).manifest(version), self.path, real
        _flip(staged / manifest.data_path, manifest.data.extents[table].offset)
        (staged / str(version)).rename(real / str(version))
        yield version
        _flip(real / manifest.data_path, manifest.data.extents[table].offset)


def _flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def held_by(router):
    """For each replica that the router reaches, by address: the versions that it has loaded."""
    return {
        replica["address"]: [v["version"] for v in status["versions"] if v["state"] == "ready"]
        for replica in router.json("/v1/shards")["replicas"]
        if (status := replica["status"])
    }


class Traffic(Callers):
    """A routed and a direct caller. Leaving it asserts that no lookup failed or was wrong."""

    def __init__(self, history, address, local_bytes=None, **lookup):
        self._history, self._lookup = history, lookup
        clients = [Client(address, 30, direct=d, local_bytes=local_bytes) for d in (False, True)]
        self._answers = [[] for _ in clients]
        pairs = zip(clients, self._answers, strict=True)
        super().__init__(clients, [partial(self._call, *pair) for pair in pairs])

    def _call(self, client, answers):
        answers.append(self._history.check(client, **self._lookup))

    def reach(self, version, answers=1):
        """Until each caller has had this many more answers, the last of them from this version."""
        goals = [len(each) + answers for each in self._answers]

        def has_arrived():
            self._raise_first_error()
            pairs = zip(self._answers, goals, strict=True)
            return all(len(each) >= goal and each[-1] == version for each, goal in pairs)

        wait_until(has_arrived, f"version {version} answers", 60)

    @property
    def paths(self):
        """For each caller, the versions that it went through."""
        return [
            [version for at, version in enumerate(each) if not at or version != each[at - 1]]
            for each in self._answers
        ]

    def _raise_first_error(self):
        if self.errors:
            raise self.errors[0]

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._raise_first_error()
