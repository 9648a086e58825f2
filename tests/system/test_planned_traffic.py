"""Plans made from a sample of requests, on real processes."""

import numpy as np
import pytest
from typer.testing import CliRunner

from shardbag import Client, JaggedBatch
from shardbag.checkpoints.sample import read_sample
from shardbag.cli.app import app
from shardbag.model.schema import Table
from shardbag.planner.traffic import with_traffic
from tests.support.cluster import ROOT, Cluster
from tests.support.models import Reference

MOVIELENS = ROOT.parent / "shared" / "data" / "movielens"


def id_shares(cluster):
    counts = np.array([shard.metric("shardbag_shard_ids_total") for shard in cluster.shards])
    return counts / counts.sum()


@pytest.mark.skipif(not MOVIELENS.is_dir(), reason="../shared/data is absent")
def test_movielens_on_four_shards_gives_none_over_30_percent_of_the_ids(tmp_path):
    sample = MOVIELENS / "requests.pt"
    flags = ("--config", MOVIELENS / "tables.yaml", "--requests", sample)
    command = ("import", MOVIELENS / "model.pt", tmp_path / "model", *flags)
    imported = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
    assert imported.exit_code == 0, imported.output
    with Cluster(tmp_path / "model", 4, "--sharding=row_wise") as cluster:
        with Client(cluster.address, timeout=30) as client:
            client.lookup(read_sample(sample))
        assert id_shares(cluster).max() <= 0.30


def test_full_shards_share_skewed_ids_and_answer_the_same(tmp_path):
    random = np.random.default_rng(0)
    bags = [(900 * random.random(random.integers(9)) ** 4).astype(int) for _ in range(800)]
    batch = JaggedBatch(["item"], np.concatenate(bags), list(map(len, bags)))
    plain = Reference([Table("item", 900, 4, ("item",), "mean")]).schema
    model = Reference(with_traffic(plain, [batch]).tables)

    with Cluster(model.write(tmp_path / "model"), 2, f"--memory={450 * 16}") as cluster:
        for direct in (False, True):
            with Client(cluster.address, timeout=30, direct=direct) as client:
                model.check(client.lookup(batch), {"item": bags})
                assert sorted(map(len, client.model().plan.by_shard)) == [1, 2]
        assert id_shares(cluster) == pytest.approx([0.5, 0.5], abs=0.03)
