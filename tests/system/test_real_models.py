"""Two DLRMs that were trained on real data, against TorchRec on their held-out requests."""

import copy
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.models.dlrm import DLRM

from shardbag import Client
from shardbag.store.directory import ModelDirectory
from shardbag.torch import attach
from tests.support.cluster import ROOT, Cluster, run
from tests.support.torchrec_reference import make_ebc

DATA = ROOT.parent / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")


@pytest.fixture(scope="module", params=["movielens", "criteo"])
def trained(request, tmp_path_factory):
    source, directory = DATA / request.param, tmp_path_factory.mktemp("real") / request.param
    imported = run("import", source / "model.pt", directory, "--config", source / "tables.yaml")
    assert imported.returncode == 0, imported.stderr

    state, held_out = torch.load(source / "model.pt"), torch.load(source / "requests.pt")
    tables = ModelDirectory(directory).newest().schema.tables
    zeros = {table.name: torch.zeros(table.num_embeddings, 16) for table in tables}
    ebc = make_ebc(tables, zeros)
    dlrm = DLRM(ebc, held_out["dense"].shape[1], [32, 16], [32, 1]).requires_grad_(False)
    dlrm.load_state_dict(state)
    kjt = KeyedJaggedTensor(held_out["keys"], held_out["values"], lengths=held_out["lengths"])
    return SimpleNamespace(directory=directory, dlrm=dlrm, ebc=ebc, kjt=kjt, **held_out)


@pytest.mark.parametrize("shards", [1, 2, 3])
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "data_parallel", "auto"])
def test_served_values_and_logits_match_torchrec(trained, shards, sharding):
    expected = trained.ebc(trained.kjt)
    with Cluster(trained.directory, shards, f"--sharding={sharding}") as cluster:
        with Client(cluster.address, timeout=30) as client:
            pooled = client.lookup(trained.kjt)
        with Client(cluster.address, timeout=30, direct=True) as client:
            np.testing.assert_array_equal(client.lookup(trained.kjt).values, pooled.values)

    assert (pooled.keys, pooled.dims) == (expected.keys(), expected.length_per_key())
    np.testing.assert_allclose(pooled.values, expected.values(), rtol=0, atol=1e-5)
    served = KeyedTensor(pooled.keys, pooled.dims, torch.from_numpy(pooled.values))
    with trained.ebc.register_forward_hook(lambda *_: served):
        logits = trained.dlrm(trained.dense, trained.kjt)
    np.testing.assert_allclose(logits.flatten(), trained.logits.flatten(), rtol=0, atol=1e-4)


def test_forked_workers_of_an_attached_model_give_the_saved_logits(trained):
    with Cluster(trained.directory, 2) as cluster, Client(cluster.address, timeout=30) as client:
        served = attach(copy.deepcopy(trained.dlrm), client)

        def score(_):
            return os.getpid(), served(trained.dense, trained.kjt).flatten()

        workers = DataLoader(range(2), num_workers=2, collate_fn=score, timeout=120)
        results = [score(None), *workers, score(None)]
    assert len({pid for pid, _ in results}) == 3
    for _, logits in results:
        np.testing.assert_allclose(logits, trained.logits.flatten(), rtol=0, atol=1e-4)
