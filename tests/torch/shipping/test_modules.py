"""Modules as people write them: padding, nested ids, subclasses, quantization and growth."""

import copy
import logging
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torchrec import EmbeddingBagCollection, KeyedTensor
from torchrec.inference.modules import quantize_inference_model

from shardbag import Client, Error, InvalidModel, InvalidRequest
from shardbag.torch import Publisher, attach, export, split
from tests.support.cluster import Cluster, wait_until
from tests.torch.shipping.models import ROWS, ids, kjt, make_models
from tests.torch.zoo import assert_same, bags, sequences, stored_rows


class Scaled(nn.Embedding):
    """Has a parameter and a table of its own, and asks its weight for the dtype."""

    def __init__(self, device=None):
        super().__init__(ROWS, 4, device=device)
        self.scale, self.positions = (
            nn.Parameter(torch.rand(4)),
            nn.Embedding(ROWS, 4, device=device),
        )

    def forward(self, ids, offset=0):
        rows = super().forward(ids) * self.scale.to(self.weight.dtype)
        return rows + self.positions(torch.arange(ids.shape[1]) + offset)


class Functional(nn.Embedding):
    def forward(self, ids):
        return functional.embedding(ids, self.weight, self.padding_idx).tanh()


class Explicit(nn.EmbeddingBag):
    def forward(self, ids):
        return nn.EmbeddingBag.forward(self, ids) + 1


class Normalized(nn.Embedding):
    def forward(self, ids):
        return functional.embedding(ids, functional.normalize(self.weight, dim=1))


class Adapted(Normalized):
    def forward_served(self, lookup, ids):
        return functional.normalize(lookup(ids), dim=-1)


class Halved(EmbeddingBagCollection):
    def forward(self, features):
        pooled = super().forward(features)
        return KeyedTensor(pooled.keys(), pooled.length_per_key(), pooled.values() / 2)


def quantized(collection, **dtypes):
    return quantize_inference_model(nn.Sequential(collection), per_table_weight_dtype=dtypes)[0]


def make_modules(device=None):
    torch.manual_seed(0)
    mixed = [("q8", "a", "SUM"), ("q4", "b", "MEAN"), ("q16", "c", "SUM"), ("shared", "a", "MEAN")]
    return nn.ModuleDict(
        {
            "words": nn.Embedding(ROWS, 4),
            "sum": nn.EmbeddingBag(ROWS, 4, mode="sum", padding_idx=2),
            "mean": nn.EmbeddingBag(ROWS, 4, mode="mean", padding_idx=-1),
            "hashed": nn.EmbeddingBag(ROWS, 4, mode="mean", padding_idx=2),
            "scaled": Scaled(device),
            "functional": Functional(ROWS, 4, device=device),
            "explicit": Explicit(ROWS, 4, padding_idx=1, device=device),
            "adapted": Adapted(ROWS, 4, device=device),
            "halved": Halved(bags(("h", ROWS, 4, ["a"], "SUM")).embedding_bag_configs()),
            "quantized": quantized(
                bags(*[(name, ROWS, 16, [key], pooling) for name, key, pooling in mixed]),
                q4=torch.quint4x2,
                q16=torch.float16,
            ),
            "quantized_sequences": quantized(sequences(("qs", ROWS, 12, ["b", "a"]))),
        }
    ).eval()


@pytest.fixture(scope="module")
def local():
    return make_modules()


@pytest.fixture(scope="module")
def served(local, tmp_path_factory):
    export(
        local,
        directory := tmp_path_factory.mktemp("modules"),
        weighted=["sum"],
        ids={"hashed": "modulo"},
    )
    with Cluster(directory, 2) as cluster, Client(cluster.address, timeout=30) as client:
        yield client


@pytest.fixture(scope="module")
def remote(served):
    return attach(make_modules(), served)


def test_padding_is_left_out_of_sums_and_of_a_means_divisor(local, remote):
    padded = torch.tensor([[2, 5, 29], [2, 2, 2], [29, 29, 29], [1, 2, 3]])
    weights, offsets = torch.rand(12), torch.tensor([0, 0, 4, 6])
    for name in ("sum", "mean", "hashed"):
        assert_same(remote[name](padded), local[name](padded))
        assert_same(remote[name](padded.ravel(), offsets), local[name](padded.ravel(), offsets))
    assert_same(
        remote.sum(padded.ravel(), offsets, weights), local.sum(padded.ravel(), offsets, weights)
    )
    assert_same(remote.hashed(padded + 5 * ROWS), local.hashed(padded))


def test_nested_ids_give_what_the_module_gives(local, remote):
    offsets = torch.tensor([0, 3, 3, 4, 9])
    nested = torch.nested.nested_tensor_from_jagged(torch.arange(9), offsets)
    weights = torch.nested.nested_tensor_from_jagged(torch.rand(9), offsets)
    actual, expected = remote.words(nested), local.words(nested)
    assert actual.is_nested and actual.shape == expected.shape
    assert_same(
        (actual * weights.unsqueeze(-1)).values(), (expected * weights.unsqueeze(-1)).values()
    )
    assert_same(remote.mean(nested), local.mean(nested))
    assert_same(
        remote.sum(nested, per_sample_weights=weights),
        local.sum(nested, per_sample_weights=weights),
    )

    gaps = torch.nested.nested_tensor_from_jagged(
        torch.arange(9), offsets, torch.tensor([1, 0, 1, 2])
    )
    for module in (remote.words, remote.mean):
        with pytest.raises(InvalidRequest, match="contiguous"):
            module(gaps)
    with pytest.raises(InvalidRequest, match="same offsets"):
        remote.sum(nested, per_sample_weights=torch.rand(9))


@pytest.mark.parametrize("name", ["scaled", "functional", "explicit", "adapted", "halved"])
def test_a_subclass_keeps_its_forward_and_gives_up_its_rows(local, served, name):
    model = attach(make_modules("meta"), served)
    model.load_state_dict(local.state_dict())
    given = kjt(5, 3) if name == "halved" else ids(5, 3)
    for module in (
        model[name],
        pickle.loads(pickle.dumps(model[name])),
        attach(model, served)[name],
    ):
        assert isinstance(module, type(local[name]))
        assert list(module.state_dict()) == (["scale"] if name == "scaled" else [])
        assert_same(module(given), local[name](given))


def test_a_subclass_can_be_split(local, remote):
    halves = split(remote.scaled, ids(4, 3))
    assert [each.tables for each in halves.inputs] == [("scaled",), ("scaled.positions",)]
    assert_same(halves.dense(*halves.lookup(given := ids(2, 6))), local.scaled(given))


def subclass(forward, **members):
    return type("Odd", (nn.Embedding,), {"forward": forward, **members})(ROWS, 4)


def with_an_alias():
    module = subclass(lambda self, ids: self.alias[ids])
    module.alias = module.weight.detach()
    return module


ODD = {
    "normalize.*forward_served": lambda: Normalized(ROWS, 4),
    "indexing": lambda: subclass(lambda self, ids: self.weight[ids]),
    "TypeError": lambda: subclass(lambda self, ids, mask: nn.Embedding.forward(self, ids) * mask),
    "without the plain lookup": with_an_alias,
    "its forward_served gives another result": lambda: subclass(
        Normalized.forward, forward_served=lambda self, lookup, ids: lookup(ids)
    ),
}


@pytest.mark.parametrize("cause", ODD)
def test_a_subclass_that_cannot_be_shown_right_is_refused(tmp_path, cause):
    model = nn.ModuleDict({"odd": ODD[cause]()})
    for call in (lambda: export(model, tmp_path), lambda: attach(model, "127.0.0.1:1")):
        with pytest.raises(InvalidModel, match=f"'odd'.*{cause}"):
            call()
    assert model.odd.weight.shape == (ROWS, 4) and not list(tmp_path.iterdir())


def test_a_use_of_the_weight_that_the_check_did_not_reach_is_an_error(remote):
    with pytest.raises(Error, match="the rows are served"):
        functional.linear(torch.rand(4), remote.scaled.weight)
    with pytest.raises(AttributeError, match=r"exclude=\['words'\]"):
        functional.linear(torch.rand(4), remote.words.weight)


def test_quantized_collections_are_served_with_their_own_codes(local, remote, served, tmp_path):
    features = kjt(9, 4)
    for name in ("quantized", "quantized_sequences"):
        assert_same(remote[name](features), local[name](features))
    dtypes = {table.name: table.dtype for table in served.model().tables}
    assert [dtypes[name] for name in ("q8", "q4", "q16")] == ["int8", "int4", "fp16"]

    export(local.quantized, tmp_path)
    export(local.quantized, tmp_path, dtype="fp32")
    for name, rows in stored_rows(tmp_path, 1).items():
        np.testing.assert_array_equal(rows, stored_rows(tmp_path, 2)[name])
    with pytest.raises(InvalidModel, match="is quantized"):
        Publisher(local.quantized, tmp_path)


def test_a_vocabulary_may_grow_under_a_running_caller(tmp_path):
    def words(rows):
        return nn.ModuleDict(
            {"words": nn.Embedding.from_pretrained(torch.arange(rows * 2.0).view(-1, 2))}
        )

    export(words(10), tmp_path)
    with Cluster(tmp_path, 1) as cluster, Client(cluster.address) as client:
        running = attach(words(10), client)
        with pytest.raises(InvalidRequest):
            running.words(torch.tensor([15]))
        for rows, policy in [(20, "exact"), (25, "modulo"), (9, "exact")]:
            version = export(words(rows), tmp_path, ids=policy)
            wait_until(lambda: client.model().version == version, "it is served")  # noqa: B023
            if rows == 20:
                assert running.words(torch.tensor([3, 15])).tolist() == [[6, 7], [30, 31]]
                attach(words(10), client, report=(reports := []).append)
                assert "served with 20 rows. The module has 10" in str(reports[0])
            else:
                why = "more rows would move its ids" if policy == "modulo" else "but 9"
                with pytest.raises(InvalidModel, match=why):
                    running.words(torch.tensor([3]))


def test_the_report_says_what_was_moved_freed_and_left(served, tmp_path, caplog):
    model = make_modules()
    model["head"] = nn.Linear(4, ROWS, bias=False)
    model.head.weight, reports = model.words.weight, []
    export(model, tmp_path, exclude=["mean"], report=reports.append)
    attach(model, served, exclude=["mean"], report=reports.append)
    for report in reports:
        freed = {module.path: module.bytes_freed for module in report.moved}
        assert [freed[path] for path in ("words", "sum", "scaled", "halved")] == [0, 480, 480, 480]
        assert report.bytes_freed == sum(freed.values()) and freed["quantized"] > 0
        assert [(each.path, each.nbytes) for each in report.left] == [("words", 480), ("mean", 480)]
        for words in (
            "tied to 'head.weight'",
            "it is excluded",
            "padding id 2",
            "forward of Scaled",
        ):
            assert words in str(report)
    assert not [record for record in caplog.records if record.name == "shardbag.torch"]


def test_rows_that_stay_in_memory_are_a_warning_if_no_report_is_asked_for(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "shardbag.torch"):
        export(copy.deepcopy(make_models()["deepfm"]), tmp_path)
    summary, warning = caplog.records
    assert summary.message.startswith("Exported 3 tables. Attaching this model frees 0 B")
    assert warning.levelname == "WARNING"
    assert "features[1].embed" in warning.message and "and 2 more" in warning.message
