"""Today's code serves, and builds on, model directories that the release wrote."""

import json
import shutil
from contextlib import contextmanager

import pytest

from tests.compatibility import plans, user
from tests.compatibility.reference import Reference
from tests.compatibility.release import PINS
from tests.support.cluster import Cluster, wait_until

NAMES = ["imported", "pruned", "overtaken", "from-bucket"]


class Copy:
    """A copy of a pinned directory, and what each of its versions must answer."""

    def __init__(self, name, folder):
        self.path = shutil.copytree(PINS / name, folder / name)
        self.pins = pins = json.loads((PINS / f"{name}.expected.json").read_text())
        self.versions = {
            int(n): Reference(pins["tables"], rows) for n, rows in pins["rows"].items()
        }

    def run(self, command, *arguments):
        return user.run(command, self.path, *arguments)

    @contextmanager
    def served(self, *options):
        with Cluster(self.path, 2, "--poll-seconds=0.02", *options) as self._cluster:
            try:
                yield self._cluster
            finally:
                user.close_clients()

    def check(self, version):
        """The service comes to this version, and every row of it is right."""
        address, model = self._cluster.address, self.versions[version]
        wait_until(lambda: user.model(address)["version"] == version, f"{version} is served")
        model.check(
            {"today": user.lookup(address, False, model.request())}, model.request(), version
        )


@pytest.mark.parametrize("name", NAMES)
def test_it_opens_whole_and_keeps_its_plan(name, tmp_path):
    copy = Copy(name, tmp_path)
    assert copy.run("inspect", "--check").count("every row checked") == len(copy.versions)
    assert plans.plan([copy.path], "--shards=2")["id"] == copy.pins["plan_id"]


@pytest.mark.parametrize("name", NAMES)
def test_it_serves_each_version_and_can_be_updated_compacted_and_pruned(name, tmp_path):
    copy = Copy(name, tmp_path)
    newest = max(copy.versions)
    with copy.served():
        copy.check(copy.pins["served"])
        for version in copy.versions:
            copy.run("activate", version)
            copy.check(version)

        copy.run("activate", "latest")
        update, updated = copy.versions[newest].updated(seed=100)
        assert user.publish_update(copy.path, update) == newest + 1
        copy.versions |= {newest + 1: updated, newest + 2: updated}
        copy.check(newest + 1)

        copy.run("compact")
        copy.run("prune", "--keep=1")
        copy.check(newest + 2)
    assert [each.parent.name for each in copy.path.rglob("*.safetensors")] == [str(newest + 2)]
    assert copy.run("inspect", "--check").count("every row checked") == 1


def test_a_compaction_that_never_caught_up_is_not_served(tmp_path):
    copy = Copy("overtaken", tmp_path)
    shutil.rmtree(copy.path / "5")
    with copy.served():
        copy.check(3)


def test_a_saved_plan_is_served_under_its_id(tmp_path):
    copy, saved = Copy("imported", tmp_path), PINS / "imported.plan.json"
    with copy.served(f"--plan={saved}") as cluster:
        copy.check(1)
        served = cluster.router.json("/v1/plan")["id"]
    assert served == json.loads(saved.read_text())["id"] != copy.pins["plan_id"]
