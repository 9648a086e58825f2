"""Attached modules against the originals."""

import copy
import io

import pytest
import torch
import torchrec.fx
from tensordict import TensorDict
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torchrec import KeyedJaggedTensor

from shardbag import Client, Error, InvalidRequest, NotFound
from shardbag.torch import RemoteEmbeddingBagCollection, RemoteEmbeddingCollection, attach, export
from tests.support.cluster import Cluster
from tests.torch.zoo import (
    KEYS,
    RAW_IDS,
    ZOO_OPTIONS,
    assert_same,
    bags,
    make_zoo,
    one_each,
    position_weighted,
    random_kjt,
    sequences,
    zch,
)

POOLED = ["towers.query.ids", "towers.candidate.ids", "towers.candidate.scored"]
COLLECTIONS = [*POOLED, "towers.query.clicks", "sequences"]


@pytest.fixture(scope="module")
def local():
    return make_zoo()


@pytest.fixture(scope="module")
def address(local, tmp_path_factory):
    export(local, directory := tmp_path_factory.mktemp("zoo"), **ZOO_OPTIONS)
    with Cluster(directory, 2) as cluster:
        yield cluster.address


@pytest.fixture(scope="module")
def client(address):
    with Client(address, timeout=30) as connected:
        yield connected


@pytest.fixture(scope="module")
def remote(local, client):
    model = make_zoo("meta")
    assert attach(model, client) is model
    model.load_state_dict(local.state_dict())
    return model


def test_two_towers_give_the_same_logits(local, remote):
    assert isinstance(remote.towers.candidate.scored, RemoteEmbeddingBagCollection)
    assert isinstance(remote.towers.query.clicks, RemoteEmbeddingCollection)
    kjt = random_kjt(batch_size=50)
    assert_same(remote.towers(kjt), local.towers(kjt))
    assert_same(copy.deepcopy(remote).towers(kjt), local.towers(kjt))


@pytest.mark.parametrize("path", [*COLLECTIONS, "positions", "positions_by_key"])
@pytest.mark.parametrize("keys", [KEYS, KEYS[::-1]], ids=["in order", "reversed"])
def test_ignores_key_order_extra_keys_and_unused_weights(local, remote, path, keys):
    kjt = random_kjt(1, keys=keys)
    assert_same(remote.get_submodule(path)(kjt), local.get_submodule(path)(kjt))


@pytest.mark.parametrize("path", COLLECTIONS)
@pytest.mark.parametrize("sizes", [[1, 6, 2, 3, 1, 4, 2], [6] * 7])
def test_variable_batches(local, remote, path, sizes):
    kjt = random_kjt(2, sizes=sizes)
    assert_same(remote.get_submodule(path)(kjt), local.get_submodule(path)(kjt))


def test_offsets_int32_and_tensordicts(local, remote):
    kjt = random_kjt(3, weighted=False)
    expected = local.towers.query.ids(kjt)
    by_offsets = KeyedJaggedTensor(KEYS, kjt.values().int(), offsets=kjt.offsets())
    assert_same(remote.towers.query.ids(by_offsets), expected)
    nested = {
        key: torch.nested.nested_tensor_from_jagged(bag.values(), lengths=bag.lengths())
        for key, bag in kjt.to_dict().items()
    }
    assert_same(remote.towers.query.ids(TensorDict(nested)), expected)


def test_a_batch_of_none(remote):
    kjt = random_kjt(batch_size=0)
    assert remote.towers.query.ids(kjt).values().shape == (0, 28)
    assert remote.sequences(kjt)["recent"].values().shape == (0, 3)


def test_zch_maps_known_and_unknown_ids(local, remote):
    kjt = one_each(torch.cat([RAW_IDS, torch.tensor([5, -5, 2**62])]))
    expected, slots = local.zch(kjt)
    assert len(slots.values().unique()) == len(RAW_IDS) + 1
    pooled, remapped = remote.zch(kjt)
    assert_same(pooled, expected)
    with pytest.raises(AttributeError, match="mapped on the shards"):
        remapped.values()

    rows, nothing = remote.zch_sequences(kjt)
    assert nothing is None
    assert_same(rows, local.zch_sequences(kjt)[0])


def test_id_policies(local, remote):
    raw = torch.tensor([2**40 + 1, -1, 29, 30, 3])
    assert_same(remote.hashed(one_each(raw, "user")), local.hashed(one_each(raw % 30, "user")))
    kept = remote.skipping(one_each(raw, "user"))["user"]
    assert kept.lengths().tolist() == [0, 0, 1, 0, 1]
    assert_same(kept.values(), local.skipping.embeddings["skipping"].weight[[29, 3]])


def test_plain_modules(local, remote):
    ids, weights = torch.tensor([[0, 29, 3], [7, 7, 1]]), torch.arange(6.0).view(2, 3)
    for name, arguments in [
        ("words", [ids]),
        ("words", [ids.T.int()]),
        ("words", [ids[0, 1]]),
        ("words", [ids[:0]]),
        ("mean_bag", [ids]),
        ("mean_bag", [ids.flatten(), torch.tensor([0, 0, 4])]),
        ("sum_bag", [ids.flatten(), torch.tensor([0, 1, 6])]),
        ("sum_bag", [ids.flatten(), torch.tensor([0, 1, 6]), weights.flatten()]),
        ("sum_bag", [ids, None, weights]),
    ]:
        expected = local[name](*arguments)
        assert_same(remote[name](*arguments), expected)
        shaped = remote[name](*(each if each is None else each.to("meta") for each in arguments))
        assert shaped.is_meta and shaped.shape == expected.shape
    assert_same(copy.deepcopy(remote.words).half()(ids), local.words(ids).half())
    with pytest.raises(InvalidRequest, match=r"weighted=\['mean_bag'\]"):
        remote.mean_bag(ids, per_sample_weights=weights)


def test_bad_inputs_are_errors(remote):
    with pytest.raises(KeyError, match="lacks feature 'history'"):
        remote.towers.query.ids(random_kjt(keys=["user", "item"]))
    with pytest.raises(InvalidRequest, match="lacks feature 'item'"):
        remote.sequences(KeyedJaggedTensor.empty())
    with pytest.raises(InvalidRequest, match="'tags' has no weights"):
        remote.towers.candidate.scored(random_kjt(weighted=False))
    with pytest.raises(InvalidRequest, match="id 53"):
        remote.towers.candidate.ids(one_each(torch.tensor([53]), "item"))
    with pytest.raises(InvalidRequest, match="sizes disagree"):
        lengths = torch.tensor([2, 2])
        remote.hashed(KeyedJaggedTensor(["user", "other"], torch.arange(3), lengths=lengths))


def test_a_lookup_started_early_keeps_its_input(local, remote):
    kjt = random_kjt(4)
    pooled, rows = local.towers.query.ids(kjt), copy.deepcopy(local.towers.query.clicks(kjt))
    first, second = remote.towers.query.ids.start(kjt), remote.towers.query.clicks.start(kjt)
    kjt.values().zero_()
    assert_same(second.wait(), rows)
    assert_same(remote.towers.query.ids(first), pooled)
    with pytest.raises(InvalidRequest, match="was given to 'hashed'"):
        remote.hashed(first)


def test_meta_inputs_and_collections_without_tables_make_no_call(address):
    with Client(address, timeout=30) as closed_soon:
        model = attach(make_zoo("meta"), closed_soon)
    kjt = random_kjt()
    with pytest.raises(Error, match="closed"):
        model.sequences(kjt)

    assert (model.empty(kjt).keys(), model.empty(kjt).values().shape) == ([], (6, 0))
    assert model.no_sequences(kjt) == {}
    keyless = KeyedJaggedTensor([], torch.empty(0), lengths=torch.empty(0).int(), stride=6)
    for meta in (kjt.to(torch.device("meta")), keyless.to(torch.device("meta"))):
        pooled = model.towers.query.ids(meta)
        assert pooled.keys() == ["user", "history", "item@item", "item@small"]
        assert pooled.values().is_meta and pooled.values().shape == (6, 28)
        rows = model.sequences(meta)["item@s2"]
        assert rows.values().is_meta and rows.values().shape[1] == 3
        assert rows.lengths().shape == (6,)


def test_checkpoints_load_with_or_without_tables(local, remote):
    assert sorted(remote.state_dict()) == [
        f"towers.{tower}.dense.{name}"
        for tower in ("candidate", "query")
        for name in ("bias", "weight")
    ]
    remote.load_state_dict(remote.state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected.*hashed.embedding_bags.other"):
        remote.load_state_dict(local.state_dict() | {"hashed.embedding_bags.other.weight": 1})


def test_hooks_and_second_uses_survive(local, client):
    words = nn.Embedding(30, 5)
    words.register_forward_hook(lambda module, ids, rows: 2 * rows)
    model = nn.ModuleDict({"words": words, "again": words, "kept": nn.Embedding(2, 2)})
    attach(model, client, exclude=["kept"])
    assert model.again is model.words and type(model.kept) is nn.Embedding
    assert_same(model.again(torch.tensor([4])), 2 * local.words.weight[[4]])


def test_hooks_keep_their_options_settings_and_handles(local, client):
    def shift(module, arguments, options):
        return (), {"input": options["input"] + 1}

    words, calls = nn.Embedding(30, 5), []
    words.scale = 3
    words.register_forward_pre_hook(shift, with_kwargs=True)
    handle = words.register_forward_hook(lambda module, ids, rows: module.scale * rows)
    words.register_forward_hook(lambda *_: calls.append(1), always_call=True, prepend=True)
    model = attach(nn.ModuleDict({"words": words}), client)
    assert_same(model.words(input=torch.tensor([4])), 3 * local.words.weight[[5]])
    handle.remove()
    assert_same(model.words(input=torch.tensor([4])), local.words.weight[[5]])
    with pytest.raises(InvalidRequest, match="id 30"):
        model.words(input=torch.tensor([29]))
    assert len(calls) == 3


def test_hooks_that_cannot_run_are_not_passed_by_in_silence(local, client):
    module, kjt = bags(("user", 41, 8, ["user"], "SUM")), random_kjt()
    module.embedding_bags["user"].register_forward_hook(lambda *_: None)
    module.register_forward_pre_hook(lambda module, features: kjt)
    with pytest.warns(RuntimeWarning, match="will not run.*'embedding_bags.user'"):
        attached = attach(module, client)
    assert_same(attached(random_kjt(1))["user"], local.towers.query.ids(kjt)["user"])
    with pytest.raises(InvalidRequest, match="pre-hook, which start would pass by"):
        attached.start(kjt)


@pytest.mark.parametrize("in_place", [True, False], ids=["module.compile", "torch.compile"])
def test_a_module_that_was_compiled_before_gives_the_served_rows(local, client, in_place):
    model, ids = nn.ModuleDict({"words": nn.Embedding(30, 5)}), torch.tensor([4])
    if in_place:
        model.words.compile(backend="eager")
    else:
        model["words"] = torch.compile(model.words, backend="eager")
    model.words(ids)
    attach(model, client)
    for each in (ids, ids + 5):
        assert_same(model.words(each), local.words(each))


@pytest.mark.parametrize("method", ["forward", "__call__"])
def test_a_method_that_the_model_has_kept_gives_the_served_rows(local, client, method):
    model, ids = nn.ModuleDict({"words": nn.Embedding(30, 5)}), torch.tensor([4])
    model.embed = getattr(model.words, method)
    assert_same(attach(model, client).embed(ids), local.words(ids))


class TakesIds(nn.Module):
    """Any kind of module as a function of one tensor, which every tracer accepts."""

    def __init__(self, module, is_plain):
        super().__init__()
        self.module, self.is_plain = module, is_plain

    def forward(self, ids):
        if self.is_plain:
            return self.module(ids)
        return self.module(KeyedJaggedTensor(["item"], ids[0], lengths=torch.ones_like(ids[0])))


def with_fake_tensors(module, ids):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        module(mode.from_tensor(ids))


TRACERS = {
    "trace": torch.jit.trace,
    "onnx": lambda module, ids: torch.onnx.export(module, (ids,), io.BytesIO(), dynamo=False),
    "script": lambda module, ids: torch.jit.script(module),
    "fx": lambda module, ids: torch.fx.symbolic_trace(module),
    "torchrec": lambda module, ids: torchrec.fx.symbolic_trace(module),
    "export": lambda module, ids: torch.export.export(module, (ids,)),
    "strict export": lambda module, ids: torch.export.export(module, (ids,), strict=True),
    "make_fx": lambda module, ids: make_fx(module)(ids),
    "fake": with_fake_tensors,
    "vmap": lambda module, ids: torch.vmap(module)(ids[None]),
    "grad": lambda module, ids: torch.func.grad(lambda x: x * module(ids))(torch.ones(())),
    "functionalize": lambda module, ids: torch.func.functionalize(module)(ids),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracing_is_refused_for_every_kind_of_module(remote, client, tracer):
    whole = nn.ModuleDict({"words": nn.Embedding(30, 5)})
    whole.__class__ = type("Whole", (nn.ModuleDict,), {"forward": lambda m, ids: m.words(ids)})
    modules = [attach(whole, client), remote.words, TakesIds(remote.mean_bag, True)]
    for name in ("hashed", "sequences", "positions", "zch", "zch_sequences"):
        modules.append(TakesIds(remote[name], False))
    for module in modules:
        with pytest.raises(Error, match="pass their outputs to the dense layers"):
            TRACERS[tracer](module, torch.tensor([[1, 2]]))


def test_a_full_graph_is_refused_with_the_same_advice(remote):
    for module in (remote.words, remote.towers):
        with pytest.raises(torch._dynamo.exc.Unsupported, match="pass their outputs to the dense"):
            torch.compile(module, backend="eager", fullgraph=True)(torch.tensor([1]))


def test_the_dense_layers_may_be_traced_or_mapped_alone(local, remote):
    ids, factors = torch.tensor([1, 2]), torch.tensor([2.0, 3.0])
    mapped = torch.vmap(lambda factor: factor * remote.words(ids))(factors)
    assert_same(mapped, factors[:, None, None] * local.words(ids))
    inputs = torch.rand(3, 32)
    dense = torch.export.export(remote.towers.query.dense, (inputs,)).module()
    assert_same(dense(inputs), local.towers.query.dense(inputs))


def test_a_lone_collection_may_order_its_tables_and_features_freely(local, client):
    tables = ("small", 30, 4, ["item"], "SUM"), ("user", 41, 8, ["user"], "SUM")
    kjt = random_kjt(5)
    expected, pooled = local.towers.query.ids(kjt), attach(bags(*tables), client)(kjt)
    assert pooled.keys() == ["item", "user"]
    assert_same(pooled.values(), torch.cat([expected["item@small"], expected["user"]], 1))


MISMATCHES = {
    "num_embeddings = 42 in the model, but 41": lambda: bags(("user", 42, 8, ["user"], "SUM")),
    "embedding_dim = 4": lambda: bags(("user", 41, 4, ["user"], "SUM")),
    "pooling = mean": lambda: bags(("user", 41, 8, ["user"], "MEAN")),
    "is_weighted = False": lambda: bags(("tags", 31, 4, ["tags"], "SUM")),
    r"features \['who'\]": lambda: bags(("user", 41, 8, ["who"], "SUM")),
    "no table 'usr'": lambda: bags(("usr", 41, 8, ["user"], "SUM")),
    "ZCH = False": lambda: bags(("z1", 20, 4, ["raw"], "SUM")),
    "ZCH = True": lambda: zch(bags(("user", 41, 8, ["user"], "SUM"))),
    r"position weights per feature = \[5, 0\]": lambda: position_weighted("p2"),
    "ids: skip": lambda: sequences(("skipping", 30, 2, ["user"]), need_indices=True),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_another_schema_is_refused_and_nothing_is_swapped(client, message):
    model = nn.ModuleDict({"words": nn.Embedding(30, 5), "other": MISMATCHES[message]()})
    before = list(model.modules())
    with pytest.raises(Error, match=message):
        attach(model, client)
    assert list(model.modules()) == before


def test_a_part_of_the_model_is_not_matched_by_guess(client):
    with pytest.raises(Error, match="pass the whole model"):
        attach(make_zoo("meta").towers.candidate, client)


def test_an_unknown_version_and_an_attached_export_are_refused(remote, client, tmp_path):
    with pytest.raises(NotFound):
        attach(make_zoo("meta"), client, version=9)
    with pytest.raises(Error, match="is attached, so it has no rows"):
        export(remote, tmp_path)
