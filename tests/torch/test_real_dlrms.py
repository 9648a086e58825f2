"""Two DLRMs that were trained on real data give their saved logits after export and attach."""

import pytest
import torch
import yaml
from torchrec import KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

from shardbag import Client
from shardbag.torch import attach, export
from tests.support.cluster import ROOT, Cluster
from tests.torch.zoo import bags

DATA = ROOT.parent / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")


def make_dlrm(source, state, dense_features, device):
    tables = []
    for table in yaml.safe_load((source / "tables.yaml").read_text())["tables"]:
        key = f"sparse_arch.embedding_bag_collection.embedding_bags.{table['name']}.weight"
        shape, pooling = state[key].shape, table["pooling"].upper()
        tables.append((table["name"], *shape, table["feature_names"], pooling))
    return DLRM(bags(*tables, device=device), dense_features, [32, 16], [32, 1])


@pytest.mark.parametrize("name", ["movielens", "criteo"])
def test_saved_logits(name, tmp_path):
    state, held_out = torch.load(DATA / name / "model.pt"), torch.load(DATA / name / "requests.pt")
    dense = held_out["dense"]
    kjt = KeyedJaggedTensor(held_out["keys"], held_out["values"], lengths=held_out["lengths"])
    trained = make_dlrm(DATA / name, state, dense.shape[1], "cpu")
    trained.load_state_dict(state)
    export(trained, tmp_path)

    with Cluster(tmp_path, 2) as cluster, Client(cluster.address, timeout=30) as client:
        served = attach(make_dlrm(DATA / name, state, dense.shape[1], "meta"), client)
        served.load_state_dict(state)
        logits = served(dense, kjt).flatten()
    torch.testing.assert_close(logits, held_out["logits"].flatten(), rtol=0, atol=1e-4)
