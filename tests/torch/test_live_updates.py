"""The publisher, and attached models while versions change."""

import copy
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from shardbag import Client, Error, NotFound
from shardbag.store.directory import ModelDirectory
from shardbag.store.updates import read_update
from shardbag.torch import Publisher, attach, export, one_version
from tests.support.cluster import Cluster, wait_until
from tests.torch.zoo import (
    TwoTower,
    assert_same,
    bags,
    one_each,
    position_weighted,
    published_ids,
    random_kjt,
    zch,
)

KJT = one_each(torch.tensor([1]), "f")


class Pair(nn.Module):
    """Two collections, with `between` called after the first has answered."""

    def __init__(self, value=0, pooling="SUM"):
        super().__init__()
        self.first = bags(("a", 4, 2, ["f"], "SUM"))
        self.second = bags(("b", 4, 2, ["f"], pooling))
        for weight in self.parameters():
            nn.init.constant_(weight, value)

    def forward(self, between=lambda: None):
        first = value_of(self.first(KJT))
        between()
        return first, value_of(self.second(KJT))


def value_of(pooled):
    return pooled.values()[0, 0].item()


class Live:
    """A served model directory, in which `swap` gives a Pair the version's number as its rows."""

    def __init__(self, directory, client):
        self.directory, self.client = directory, client

    def wait_for(self, version):
        wait_until(lambda: self.client.model().version == version, f"version {version} is served")
        return version

    def swap(self, **options):
        version = ModelDirectory(self.directory).newest().version + 1
        return self.wait_for(export(Pair(version, **options), self.directory))


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    export(Pair(1), directory := tmp_path_factory.mktemp("live"))
    with Cluster(directory, 2) as cluster, Client(cluster.address, timeout=30) as client:
        yield Live(directory, client)


def test_one_pass_has_one_version_and_the_next_moves_on(live):
    old = live.swap()
    model, pinned = attach(Pair(), live.client), attach(Pair(), live.client, version=old)
    early = model.second.start(KJT)
    assert value_of(early.wait()) == old

    assert model(between=live.swap) == (old, old)
    assert model() == (old + 1, old + 1)
    assert pinned() == (old, old)
    with one_version():
        assert value_of(model.first(KJT)) == value_of(early.wait()) == old + 1
    assert attach(pinned, live.client, version=old + 1)() == (old + 1, old + 1)


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_a_compiled_model_keeps_to_one_version_too(live):
    old = live.swap()
    model = torch.compile(attach(Pair(), live.client), backend="eager")
    assert model(between=torch.compiler.disable(live.swap)) == (old, old)
    assert model() == (old + 1, old + 1)


def test_an_interrupted_pass_leaves_no_pin_and_a_changed_schema_is_refused(live):
    def interrupt():
        raise KeyboardInterrupt

    live.swap()
    model = copy.deepcopy(attach(Pair(), live.client))
    with pytest.raises(KeyboardInterrupt):
        model(between=interrupt)
    version = live.swap(pooling="MEAN")
    with pytest.raises(Error, match=f"pooling = sum in the model, but mean in version {version}"):
        model()


def test_a_version_that_takes_a_deleted_ones_number_is_not_taken_for_it(live):
    def replace(**options):
        shutil.rmtree(live.directory / str(number))
        assert export(Pair(-1, **options), live.directory) == number
        uid = ModelDirectory(live.directory).newest().uid
        wait_until(lambda: live.client.model().version_uid == uid, "the new one is served")

    number = live.swap()
    model, pinned = attach(Pair(), live.client), attach(Pair(), live.client, version=number)
    with pytest.raises(NotFound, match="another has taken its number"):
        model(between=replace)
    assert model() == (-1, -1)
    with pytest.raises(NotFound, match="another has taken its number"):
        pinned()
    replace(pooling="MEAN")
    with pytest.raises(Error, match="pooling = sum in the model, but mean"):
        model()


def step(model, optimizer, *inputs):
    optimizer.zero_grad()
    model(*inputs).square().sum().backward()
    optimizer.step()


def test_published_rows_bring_the_service_level_with_training(live):
    torch.manual_seed(0)
    model, probe = TwoTower(), random_kjt(9, batch_size=100)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    live.wait_for(base := export(model, live.directory))
    served = attach(TwoTower("meta"), live.client)

    with Publisher(model, live.directory) as publisher:
        for number in (1, 2):
            step(model, optimizer, random_kjt(number))
            step(model, optimizer, random_kjt(10 + number, sizes=[1, 6, 2, 3, 6, 4, 2]))
            served.load_state_dict(model.state_dict())
            expected = copy.deepcopy(model)(probe)  # A copy's batches are not noted.
            assert not torch.allclose(served(probe), expected, atol=1e-3)
            assert live.wait_for(publisher.publish()) == base + number
            assert_same(served(probe), expected)


def test_notes_training_batches_and_keeps_them_through_a_failure(tmp_path):
    model = nn.ModuleDict({"words": nn.Embedding(10**5, 4), "bag": nn.EmbeddingBag(9, 4)})
    export(model, tmp_path)
    publisher = Publisher(model, tmp_path)
    with torch.no_grad():
        model.eval().words(torch.tensor([1]))
    assert publisher.publish() == 1

    ids = torch.arange(5, 90_000)  # More than one chunk, and more than is noted unmerged.
    model.train().words(input=ids.view(5, -1).int())
    ids.zero_()
    model.bag(torch.tensor([[8, 2, 8]]))
    ModelDirectory(tmp_path).activate(1)
    with pytest.raises(Error, match="pinned"):
        publisher.publish()
    ModelDirectory(tmp_path).activate(None)
    assert publisher.publish() == 2
    assert published_ids(tmp_path, 2) == {"words": list(range(5, 90_000)), "bag": [2, 8]}
    directory = ModelDirectory(tmp_path)
    packed = read_update(directory, directory.manifest(2))["words"].rows
    np.testing.assert_array_equal(packed.view("<f4"), model.words.weight.detach()[5:90_000])

    publisher.close()
    with pytest.raises(Error, match="closed"):
        publisher.publish()


def test_warns_when_momentum_moves_rows_that_no_batch_read(tmp_path, recwarn):
    torch.manual_seed(0)
    model = nn.Embedding(10, 4)
    export(model, tmp_path)
    with Publisher(model, tmp_path) as publisher:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for row in (0, 1):
            step(model, optimizer, torch.tensor([row]))
            publisher.publish()
        optimizer = torch.optim.Adam(model.parameters())
        step(model, optimizer, torch.tensor([2]))
        publisher.publish()
        assert not [each for each in recwarn if each.category is RuntimeWarning]
        step(model, optimizer, torch.tensor([3]))
        with pytest.warns(RuntimeWarning, match="changed though no batch read them"):
            publisher.publish()


def test_refuses_what_a_row_update_cannot_carry(tmp_path):
    model = nn.ModuleDict(
        {"z": zch(bags(("z", 9, 4, ["raw"], "SUM"))), "p": position_weighted("p")}
    )
    export(model, tmp_path)
    with pytest.raises(Error, match=r"'z' .* has ZCH tables"):
        Publisher(model, tmp_path)
    with pytest.raises(Error, match="num_embeddings = 31"):
        Publisher(bags(("p", 31, 4, ["item"], "SUM")), tmp_path)

    with Publisher(model, tmp_path, exclude=["z"]) as publisher:
        model.p(random_kjt())
        assert publisher.publish() == 2
        model.p._feature_processors.position_weights["recent"].data += 1
        with pytest.raises(Error, match="position weights of table 'p' differ"):
            publisher.publish()
