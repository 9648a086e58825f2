"""Modules whose ids are the keys of a keyed table."""

import numpy as np
import pytest
import torch
from torch import nn

from shardbag import Client, InvalidModel, InvalidRequest, hash_strings, publish, publish_update
from shardbag.torch import Publisher, attach, export, split
from tests.support.cluster import Cluster, wait_until
from tests.torch.zoo import assert_same, bags, one_each, sequences

KEYS = torch.tensor([2**40, -7, 3])
ROWS = torch.arange(12.0).view(3, 4)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    tables = dict.fromkeys(["words", "bag", "pooled", "jagged"], (KEYS, ROWS))
    publish(
        path := tmp_path_factory.mktemp("keyed"),
        tables | {"skus": (["a", "b", "c"], ROWS)},
        pooling=dict.fromkeys(["words", "jagged", "skus"], "none")
        | {"bag": "mean", "pooled": "sum"},
        unknown={"words": "zeros", "bag": "skip", "jagged": "skip"},
        feature_names={"pooled": ["item"], "jagged": ["seen"]},
    )
    return path


@pytest.fixture(scope="module")
def client(path):
    with Cluster(path, 2, "--poll-seconds=0.02") as cluster, Client(cluster.address, 30) as client:
        yield client


class Ranker(nn.Module):
    """A module's own size says nothing of a keyed table."""

    def __init__(self):
        super().__init__()
        self.words, self.skus = nn.Embedding(1, 4), nn.Embedding(1, 4)
        self.bag = nn.EmbeddingBag(1, 4, mode="mean")

    def forward(self, words, skus):
        return self.words(words).sum(1) + self.bag(words) + self.skus(skus)


def test_plain_modules_take_keys_and_hashes_and_see_inserts(client, path):
    inputs = torch.tensor([[-7, 99], [3, 2**40]]), torch.from_numpy(hash_strings(["c", "a"]))
    model = attach(Ranker().eval(), client, example=inputs)
    expected = torch.stack([2 * ROWS[1] + ROWS[2], 1.5 * (ROWS[2] + ROWS[0]) + ROWS[0]])
    torch.testing.assert_close(model(*inputs), expected)
    halves = split(model, inputs)
    torch.testing.assert_close(halves.dense(*halves.lookup(*inputs)), expected)
    with pytest.raises(
        InvalidRequest, match=r"key with hash 0x\w+ \(sample 0\) is not in table 'skus'"
    ):
        model(inputs[0], inputs[1] + 1)

    publish_update(path, {"words": ([99], np.ones((1, 4)))})
    wait_until(lambda: torch.equal(model(*inputs)[0], expected[0] + 1), "the new key is served")


def test_collections_take_keys(client):
    pooled = attach(bags(("pooled", 1, 4, ["item"], "SUM"), device="meta"), client)
    assert_same(pooled(one_each(KEYS, "item")).values(), ROWS)
    jagged = attach(sequences(("jagged", 1, 4, ["seen"])), client)
    seen = jagged(one_each(torch.tensor([3, 4, -7]), "seen"))["seen"]
    assert seen.lengths().tolist() == [1, 0, 1] and torch.equal(seen.values(), ROWS[[2, 1]])


def test_what_cannot_work_with_keys_is_refused(client, path, tmp_path):
    with pytest.raises(InvalidModel, match="'jagged' has unknown: skip"):
        attach(nn.ModuleDict({"jagged": nn.Embedding(3, 4)}), client)
    with pytest.raises(InvalidModel, match="the model's rows have no keys"):
        Publisher(nn.ModuleDict({"words": nn.Embedding(3, 4)}), path)
    with pytest.raises(InvalidModel, match="ids is 'keyed'; choose from"):
        export(nn.Embedding(3, 4), tmp_path, ids="keyed")
