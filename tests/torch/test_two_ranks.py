"""Export and the publisher on a DistributedModelParallel model. `two_ranks.py` does the work."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from shardbag import Client, InvalidModel
from shardbag.model.keyed import rank_of
from shardbag.store.directory import ModelDirectory
from shardbag.store.updates import read_update
from shardbag.torch import attach
from tests.checkpoints.models import run_import
from tests.compatibility.user import run
from tests.support.cluster import ROOT, Cluster, environment
from tests.support.copies import ROOMY, warm
from tests.torch.two_ranks import SMALL_HASH_SIZE, ZCH_IDS, zch_batch, zch_outputs, zch_towers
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
        ids, packed, _ = update[name]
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


def test_sharded_position_weights_are_kept(out, seen):
    state = seen[0]["positions"]
    (table,) = ModelDirectory(out / "positions").newest().schema.tables
    weights = state["0._feature_processors.position_weights.recent"].tolist()
    assert table.position_weights == (tuple(weights), ())
    rows = state["0._embedding_bag_collection.embedding_bags.p.weight"]
    np.testing.assert_array_equal(stored_rows(out / "positions")["p"], rows)


@pytest.mark.parametrize(("way", "shards"), [("export", 3), ("import", 1)])
def test_sharded_zch_answers_as_in_training_for_unknown_ids_too(out, seen, tmp_path, way, shards):
    path = out / "zch"
    if way == "import":
        tables = [
            {"name": "z", "feature_names": ["raw"]},
            {"name": "m", "feature_names": ["many"], "pooling": "mean"},
            {"name": "s", "feature_names": ["seen"], "pooling": "none"},
        ]
        options = {"input_hash_size": 2**63 - 1}
        with pytest.raises(InvalidModel, match=r"table 's': .* another input_hash_size"):
            run_import(tmp_path, out / "zch-checkpoint", *tables, **options)
        tables[2]["input_hash_size"] = SMALL_HASH_SIZE
        run_import(tmp_path, out / "zch-checkpoint", *tables, **options)
        path = tmp_path / "ctr"
    with (
        Cluster(path, shards, "--sharding=row_wise") as cluster,
        Client(cluster.address, 30, local_bytes=ROOMY) as client,
    ):
        model = attach(zch_towers().eval(), client)
        for rank, has_copies in [(0, False), (1, False), (0, True), (1, True)]:
            batch = zch_batch(100 + rank, unseen=True)
            if has_copies:
                warm(client, "zms", batch)
            unknown = client.lookup(batch).unknown
            assert all(0 < unknown[key] < len(ids.values()) for key, ids in batch.to_dict().items())
            torch.testing.assert_close(zch_outputs(model, batch), seen[rank]["zch"])
        if way == "import":
            config = f"--config={tmp_path / 'config.json'}"
            assert "matches" in run("verify", cluster.address, out / "zch-checkpoint", config)
    assert all("has ZCH tables" in each["zch publisher"] for each in seen)


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("size", [0, 5, 4001, 2**32, 2**63 - 1])
def test_an_ids_rank_is_the_one_that_fbgemm_sends_it_to(ranks, size):
    ids = torch.cat([ZCH_IDS, torch.tensor([size - 1, size, size // 2])])
    lengths, *_ = torch.ops.fbgemm.block_bucketize_sparse_features(
        torch.ones_like(ids),
        ids,
        bucketize_pos=False,
        sequence=True,
        block_sizes=torch.tensor([-(-size // ranks)]),
        total_num_blocks=torch.tensor([ranks]),
        my_size=ranks,
        keep_orig_idx=True,
    )
    assert rank_of(ids.numpy(), size, ranks).tolist() == lengths.view(ranks, -1).argmax(0).tolist()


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
