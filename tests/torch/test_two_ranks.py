"""Export and the publisher on a DistributedModelParallel model. `two_ranks.py` does the work."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from shardbag import Client
from shardbag.store.directory import ModelDirectory
from shardbag.store.updates import read_update
from shardbag.torch import attach
from tests.support.cluster import ROOT, Cluster, environment
from tests.torch.zoo import (
    TwoTower,
    assert_same,
    newest_rows,
    one_each,
    published_ids,
    random_kjt,
    stored_rows,
)

TABLES = {
    "user": ("query.ids.embedding_bags.user", ["user"]),
    "query.ids.item": ("query.ids.embedding_bags.item", ["history", "item"]),
    "small": ("query.ids.embedding_bags.small", ["item"]),
    "clicked": ("query.clicks.embeddings.clicked", ["clicks"]),
    "tags": ("candidate.scored.embedding_bags.tags", ["tags"]),
    "candidate.ids.item": ("candidate.ids.embedding_bags.item", ["item"]),
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.torch.two_ranks", path]
    ended = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-5000:]
    return path


@pytest.fixture(scope="module")
def seen(out):
    return [torch.load(out / f"rank{rank}.pt") for rank in range(2)]


def test_every_layout_is_exported_bit_for_bit(out, seen):
    assert [each["exported"] for each in seen] == [1, 1]
    rows = stored_rows(out / "towers")
    assert set(rows) == set(TABLES)
    for name, (key, _) in TABLES.items():
        assert not torch.equal(
            *(seen[0][when][f"{key}.weight"] for when in ("trained", "untrained"))
        )
        np.testing.assert_array_equal(rows[name], seen[0]["trained"][f"{key}.weight"])


def test_three_shards_give_each_ranks_logits(out, seen):
    ModelDirectory(out / "towers").activate(1)
    with Cluster(out / "towers", 3) as cluster, Client(cluster.address, timeout=30) as client:
        model = attach(TwoTower("meta"), client, version=1)
        model.load_state_dict(seen[0]["trained"])
        for rank in range(2):
            assert_same(model(random_kjt(100 + rank)).detach(), seen[rank]["logits"])
        rows = model.candidate.ids(one_each(torch.arange(53), "item")).values()
    assert torch.equal(rows, seen[0]["trained"]["candidate.ids.embedding_bags.item.weight"])


def test_sharded_torchrec_has_the_quirks_that_export_and_the_guide_warn_of(seen):
    # Two rows of ones. Unsharded, this is a: 2, b: 1, c: 1, d: 2, with or without weights.
    assert seen[0]["pooled"] == [("a", 1), ("c", 0.5), ("b", 1), ("d", 2)]
    assert dict(seen[0]["weighed"])["d"] == 6
    (warning,) = seen[0]["warned"]
    assert "did not pool tables ['a', 'c'] as configured" in warning


def test_the_update_has_the_rows_that_either_rank_read_and_all_that_changed(out, seen):
    assert [each["published"] for each in seen] == [[2, 2], [2, 2]]
    directory = ModelDirectory(out / "towers")
    update, rows = read_update(directory, directory.manifest(2)), stored_rows(out / "towers")
    batches = [random_kjt(200 + rank, batch_size=2) for rank in range(2)]
    for name, (key, features) in TABLES.items():
        ids, packed = update[name]
        read = torch.cat([batch[feature].values() for batch in batches for feature in features])
        assert ids.tolist() == read.unique().tolist()
        rows[name][ids] = packed.view("<f4")
        np.testing.assert_array_equal(rows[name], seen[0]["updated"][f"{key}.weight"])


def test_rows_that_a_train_pipeline_changes_are_published(out, seen):
    assert all(each["patched"] for each in seen)
    assert published_ids(out / "pipeline", 2) == {"t": [0, 1, 2, 10, 11, 12, 28, 29]}
    trained = seen[0]["pipelined"]["ids.embedding_bags.t.weight"]
    np.testing.assert_array_equal(newest_rows(out / "pipeline")["t"], trained)


def test_a_hook_inside_a_sharded_collection_is_refused_on_both_ranks(seen):
    assert all("hook '<lambda>' on '_lookups.0'" in each["hooked"] for each in seen)


def test_a_large_table_travels_in_bounded_chunks(out, seen):
    (rows,) = stored_rows(out / "big").values()
    np.testing.assert_array_equal(rows, np.arange(200_001)[:, None].repeat(8, axis=1))
    sent = seen[0]["sent"] + seen[1]["sent"]
    assert sum(sent) == rows.nbytes and max(sent) <= 2**20


def test_torchs_own_dtensor(out):
    rows = stored_rows(out / "dtensor")["embedding"]
    np.testing.assert_array_equal(rows, np.arange(21).reshape(7, 3))


def test_whole_copies_give_one_version_with_every_ranks_rows(out):
    directory = ModelDirectory(out / "copies")
    assert directory.versions() == [1, 2]
    assert read_update(directory, directory.manifest(2))["embedding"][0].tolist() == [3, 4]


def test_sharded_position_weights_are_kept_and_sharded_zch_is_refused(out, seen):
    state = seen[0]["positions"]
    (table,) = ModelDirectory(out / "positions").newest().schema.tables
    weights = state["0._feature_processors.position_weights.recent"].tolist()
    assert table.position_weights == (tuple(weights), ())
    rows = state["0._embedding_bag_collection.embedding_bags.p.weight"]
    np.testing.assert_array_equal(stored_rows(out / "positions")["p"], rows)
    assert all("sharded ZCH table" in each["zch"] for each in seen)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("one rank's options", "dtype is 'int2'"),
        ("ranks disagree", "ranks 0 and 1 differ"),
        ("the writer's disk", "meeting"),
        ("no directory", "does not exist"),
        ("a sender", "on rank 1: MemoryError: full"),
        ("a late row", "row 200000, column 0 is nan"),
    ],
)
def test_a_failure_on_one_rank_reaches_both_and_adds_no_version(out, seen, failure, message):
    for each in seen:
        assert message in each["failures"][failure]
    assert not list(out.glob("no/*/manifest.json"))
