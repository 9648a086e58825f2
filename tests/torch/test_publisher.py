"""After `publish`, the directory has the model's rows, whatever moved them."""

import copy
import shutil
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardbag import Error, publish_update
from shardbag.store.compact import compact
from shardbag.store.directory import ModelDirectory
from shardbag.torch import Publisher, export
from tests.torch.zoo import bags, newest_rows, one_each, published_ids

IDS = torch.tensor([3, 7])


def train(model, loss, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.zero_grad()
    loss().sum().backward()
    optimizer.step()


def assert_level(path, module):
    (rows,) = newest_rows(path).values()
    np.testing.assert_array_equal(rows, next(module.parameters()).detach())


@pytest.fixture
def words(tmp_path):
    export(module := nn.Embedding(10, 4), tmp_path)
    return module


def with_ids_changed_by_a_hook(module):
    module.register_forward_pre_hook(lambda module, ids: IDS)
    return module(IDS + 1)


def with_per_sample_gradients(module):
    def loss(weight, ids):
        return torch.func.functional_call(module, {"weight": weight}, ids).sum()

    gradients = torch.vmap(torch.func.grad(loss), (None, 0))(module.weight.detach(), IDS)
    return module.weight * gradients.sum(0)


CALLS = {
    "forward": lambda module: module.forward(IDS),
    "keyword": lambda module: module(input=IDS),
    "functional": lambda module: nn.functional.embedding(IDS, module.weight),
    "indexing": lambda module: module.weight[IDS],
    "compiled": lambda module: torch.compile(module, backend="eager", fullgraph=True)(IDS),
    "checkpointed": lambda module: checkpoint(module.forward, IDS, use_reentrant=False),
    "hooked": with_ids_changed_by_a_hook,
    "transformed": with_per_sample_gradients,
}


@pytest.mark.parametrize("call", CALLS)
def test_the_rows_are_published_however_the_module_is_called(tmp_path, words, call):
    with Publisher(words, tmp_path) as publisher:
        train(words, lambda: CALLS[call](words))
        assert [publisher.publish(), publisher.publish()] == [2, 2]
    assert published_ids(tmp_path, 2) == {"embedding": [3, 7]}
    assert_level(tmp_path, words)


def test_an_inner_bag_that_is_called_directly_or_gets_other_ids(tmp_path):
    def shift(module, arguments, options):
        return arguments, options | {"input": options["input"] + 1}

    export(model := bags(("t", 10, 4, ["f"], "SUM")), tmp_path)
    inner = model.embedding_bags["t"]
    with Publisher(model, tmp_path) as publisher:
        train(model, lambda: inner(IDS[None]))
        assert published_ids(tmp_path, publisher.publish()) == {"t": [3, 7]}
        inner.register_forward_pre_hook(shift, with_kwargs=True)
        train(model, lambda: model(one_each(torch.tensor([0]), "f")).values())
        publisher.publish()
    assert_level(tmp_path, model)


@pytest.mark.filterwarnings("ignore:.*changed though no batch read them")
@pytest.mark.parametrize(
    ("kind", "options"),
    [("SGD", {"momentum": 0.9}), ("SGD", {"weight_decay": 0.1}), ("Adam", {"fused": True})],
)
def test_rows_that_the_optimizer_moves_unread(tmp_path, words, kind, options):
    optimizer = getattr(torch.optim, kind)(words.parameters(), lr=0.1, **options)
    with Publisher(words, tmp_path) as publisher:
        for row in range(3):
            train(words, lambda row=row: words(torch.tensor([row])), optimizer)
            publisher.publish()
            assert_level(tmp_path, words)


EDITS = {
    "tied output": lambda m: train(m, lambda: nn.functional.linear(m(IDS), m.weight)),
    "checkpoint": lambda m: m.load_state_dict(nn.Embedding(10, 4).state_dict()),
    "new parameter": lambda m: m.load_state_dict(nn.Embedding(10, 4).state_dict(), assign=True),
    "one bit": lambda m: m.weight.detach().numpy().view("i4")[5, 3:].__ixor__(1),
    "two signs": lambda m: m.weight.data[5, :2].neg_(),
    "columns swapped": lambda m: m.weight.data[5].copy_(m.weight.data[5].flip(0)),
    "rows swapped": lambda m: m.weight.data.copy_(m.weight.data.flip(0)),
    "narrowed": lambda m: m.half(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_rows_that_are_edited(tmp_path, words, edit):
    with Publisher(words, tmp_path) as publisher:
        EDITS[edit](words)
        assert publisher.publish() == 2
    assert_level(tmp_path, words)


def test_a_publish_before_the_step_and_a_failed_one_lose_nothing(tmp_path, words):
    with Publisher(words, tmp_path) as publisher:
        loss = words(IDS)
        assert publisher.publish() == 2
        train(words, lambda: loss)
        words.weight.data[0] = torch.nan
        with pytest.raises(Error, match="row 0, column 0 is nan"):
            publisher.publish()
        words.weight.data[0] = 1
        assert published_ids(tmp_path, publisher.publish()) == {"embedding": [0, 3, 7]}
    assert_level(tmp_path, words)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8", "int4"])
def test_rows_that_differ_before_the_publisher_is_made_are_warned_of(tmp_path, dtype):
    # Several blocks of the file, which end inside rows.
    export(model := nn.Embedding(50_000, 25), tmp_path, dtype=dtype)
    model.weight.data[[1, 2, 49_999]] += 1
    publish_update(tmp_path, {"embedding": ([2], model.weight.data[[2]])})
    with pytest.warns(RuntimeWarning, match="differs from this model already.*'embedding': 2}"):
        publisher = Publisher(model, tmp_path)
    model.weight.data[5] += 1
    assert published_ids(tmp_path, publisher.publish()) == {"embedding": [5]}


def test_a_deleted_update_is_published_again_though_its_number_is_taken(tmp_path, words):
    with Publisher(words, tmp_path) as publisher:
        train(words, lambda: words(IDS))
        shutil.rmtree(tmp_path / str(publisher.publish()))
        assert publish_update(tmp_path, {"embedding": ([0], words.weight.data[:1])}) == 2
        assert publisher.publish() == 3
    assert_level(tmp_path, words)


def test_only_another_models_full_version_is_warned_of(tmp_path, words):
    with Publisher(words, tmp_path) as publisher:
        with warnings.catch_warnings(action="error"):
            for rewrite in (
                lambda: compact(ModelDirectory(tmp_path)),
                lambda: export(words, tmp_path),
            ):
                train(words, lambda: words(IDS))
                publisher.publish()
                rewrite()
            number = publisher.publish()

        shutil.rmtree(tmp_path / str(number))
        other = copy.deepcopy(words)
        other.weight.data += 1
        assert export(other, tmp_path) == number
        train(words, lambda: words(IDS))
        with pytest.warns(RuntimeWarning, match=f"full version {number} .* two models"):
            assert published_ids(tmp_path, publisher.publish()) == {"embedding": [3, 7]}
