"""One cluster serves all of `models.py`, and the tables that tests build models of their own on."""

import copy

import pytest
import torch
from torch import nn

from shardbag import Client
from shardbag.torch import attach, export
from tests.support.cluster import Cluster
from tests.torch.shipping.models import ROWS, make_models
from tests.torch.zoo import bags, sequences


class CountingClient(Client):
    calls = 0

    def _start_lookup(self, *arguments, **options):
        self.calls += 1
        return super()._start_lookup(*arguments, **options)


@pytest.fixture(scope="session")
def originals():
    models = make_models()
    models.update({name: nn.Embedding(ROWS, 4) for name in ("first", "second")})
    models["bag"] = nn.EmbeddingBag(ROWS, 4, mode="sum")
    models["pooled"] = bags(("p", ROWS, 4, ["a"], "SUM"))
    models["jagged"] = sequences(("j", ROWS, 4, ["a"]))
    return models.eval()


@pytest.fixture(scope="session")
def address(originals, tmp_path_factory):
    export(originals, directory := tmp_path_factory.mktemp("shipping"), weighted=["plain.scored"])
    with Cluster(directory, 2) as cluster:
        yield cluster.address


@pytest.fixture
def client(address):
    with CountingClient(address, timeout=30) as connected:
        yield connected


@pytest.fixture
def attached(originals, client):
    """An attached copy of one of the models."""

    def make(name):
        return attach(copy.deepcopy(originals), client)[name]

    return make


@pytest.fixture
def build(originals, client):
    """A model of the small tables with this forward, and a copy of it that is attached."""

    def make(forward, **options):
        torch.manual_seed(0)
        local = type("Built", (nn.Module,), {"forward": forward})()
        for name in ("first", "second", "bag", "pooled", "jagged"):
            local.add_module(name, copy.deepcopy(originals[name]))
        local.norm, local.drop = nn.BatchNorm1d(4), nn.Dropout(0.5)
        local.register_buffer("steps", torch.tensor(0))
        return local.eval(), attach(copy.deepcopy(local), client, **options)

    return make
