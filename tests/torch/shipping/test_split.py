"""The halves against the original model, eagerly and in each exported form."""

import copy
import dataclasses
import json
import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchrec import KeyedJaggedTensor

from shardbag import InvalidRequest
from shardbag.torch import split
from tests.torch.shipping.models import MODELS, STAGES, arguments_for, ids, kjt
from tests.torch.zoo import random_kjt

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SIZES = [(5, 3), (1, 1), (2, 9), (33, 2)]
WITHOUT_US = """
import sys
sys.modules.update(dict.fromkeys(["shardbag", "torchrec", "fbgemm_gpu", "torch_rechub"]))
import torch
for path in sys.argv[1:]:
    if path.endswith("aot.pt2"):
        run = torch._inductor.aoti_load_package(path)
    else:
        run = torch.export.load(path).module()
    for inputs, expected in torch.load(path + ".cases"):
        torch.testing.assert_close(torch.utils._pytree.tree_leaves(run(*inputs)), expected)
print(len(sys.argv) - 1, "agree")
"""


def cases_of(halves, original, name):
    with torch.no_grad():
        for size, length in SIZES:
            arguments = arguments_for(name, size, length)
            yield halves.lookup(*arguments), tree_leaves(original(*arguments))


def exported(halves, name):
    inputs = halves.lookup(*arguments_for(name, 4))
    return torch.export.export(halves.dense, inputs, dynamic_shapes=halves.dynamic_shapes)


def assert_runs_without_us(*paths):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_US, *paths], capture_output=True, text=True
    )
    assert done.stdout == f"{len(paths)} agree\n", done.stderr


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Tests save programs here. One process then runs them all, since it is slow to start."""
    yield (folder := tmp_path_factory.mktemp("programs"))
    if paths := sorted(map(str, folder.glob("*.pt2"))):
        assert_runs_without_us(*paths)


@pytest.mark.heavy
@pytest.mark.parametrize("name", MODELS)
def test_the_dense_half_equals_the_model_in_every_form(originals, attached, client, programs, name):
    halves = split(attached(name), arguments_for(name, 4))
    client.calls = 0
    cases = list(cases_of(halves, originals[name], name))
    assert client.calls == len(SIZES) * STAGES[name]

    torch.export.save(program := exported(halves, name), programs / f"{name}.pt2")
    torch.save(cases, programs / f"{name}.pt2.cases")
    model = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for inputs, expected in cases:
        assert type(inputs) is tuple
        torch.testing.assert_close(tree_leaves(halves.dense(*inputs)), expected)
        torch.testing.assert_close(tree_leaves(program.module()(*inputs)), expected)
        named = {
            each.name: value.numpy() for each, value in zip(halves.inputs, inputs, strict=True)
        }
        actual = list(map(torch.from_numpy, session.run(None, named)))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["sequences", "dlrm", "din"])
def test_aot_inductor_compiles_it(originals, attached, programs, name):
    halves = split(attached(name), arguments_for(name, 4))
    path = str(programs / f"{name}.aot.pt2")
    torch._inductor.aoti_compile_and_package(exported(halves, name), package_path=path)
    torch.save(cases := list(cases_of(halves, originals[name], name)), f"{path}.cases")
    run = torch._inductor.aoti_load_package(path)
    for inputs, expected in cases:
        torch.testing.assert_close(tree_leaves(run(*inputs)), expected)


def test_a_caller_can_feed_it_from_the_description_alone(originals, attached, client):
    halves = split(attached("sequences"), arguments_for("sequences", 4))
    described = json.loads(json.dumps([dataclasses.asdict(each) for each in halves.inputs]))
    (features,) = arguments_for("sequences", 7, 5)
    inputs, sizes = [], {}
    for each in described:
        if each["kind"] == "argument":
            inputs.append(eval(each["arguments"][0], {"features": features}))
        else:
            assert each["arguments"] == ["features"] and not each["ids_are_computed"]
            bags = {key: features[key].to_dense() for key in each["features"]}
            weights = {"c": features["c"].to_dense_weights()} if "c" in bags else None
            reply = client.lookup(bags, weights, tables=each["tables"])
            if each["kind"] == "pooled":
                values = np.hstack([reply[name] for name in each["outputs"]])
            else:
                values = getattr(reply.sequences[each["outputs"][0]], each["kind"].split("_")[1])
            inputs.append(torch.tensor(values))
        assert str(inputs[-1].dtype) == f"torch.{each['dtype']}"
        for size, actual in zip(each["shape"], inputs[-1].shape, strict=True):
            assert sizes.setdefault(size, size if isinstance(size, int) else actual) == actual
    assert sizes["batch"] == 7
    torch.testing.assert_close(halves.dense(*inputs), originals["sequences"](features))


def test_inputs_are_named_for_each_call_and_computed_ids_are_marked(attached):
    inputs = {
        each.name: each for each in split(attached("plain"), arguments_for("plain", 4)).inputs
    }
    assert (inputs["plain_items"].call, inputs["plain_items_call2"].call) == (1, 2)
    assert inputs["plain_items_call2"].arguments == ("pair[0]",)
    assert inputs["plain_items"].shape == ("batch", "pair_1_dim1", 4)
    assert inputs["plain_items_call2"].shape == ("batch", 4)
    assert inputs["plain_scored"].arguments == tuple(
        f"bags[{key!r}]" for key in ("values", "offsets", "weights")
    )
    assert inputs["plain_tags"].padding_idx == 3
    computed = {name for name, each in inputs.items() if each.ids_are_computed}
    assert computed == {"plain_items", "plain_crossed"}

    staged = split(attached("staged"), arguments_for("staged", 4)).inputs
    assert [(each.stage, each.ids_are_computed) for each in staged] == 2 * [(1, False)] + 2 * [
        (2, True)
    ]


def test_a_kjt_that_only_collections_read_is_no_input_and_may_have_any_form(originals, attached):
    model = attached("dlrm")
    halves = split(model, arguments_for("dlrm", 4))
    assert [each.kind for each in halves.inputs] == ["argument", "pooled"]
    dense = torch.rand(6, 4)
    for features in (
        random_kjt(keys=["z", "c", "b", "a"]),
        random_kjt(keys=["a", "b", "c"], sizes=[1, 6, 2], weighted=False),
    ):
        inputs, version = halves.lookup_with_version(dense, sparse_features=features)
        torch.testing.assert_close(halves.dense(*inputs), originals["dlrm"](dense, features))
        assert version == 1
    assert {name: id(each) for name, each in halves.dense.named_parameters()} == {
        name: id(each) for name, each in model.named_parameters()
    }


def test_sequences_may_all_be_empty(originals, attached):
    halves = split(attached("towers"), arguments_for("towers", 4))
    keys = random_kjt().keys()
    features = KeyedJaggedTensor(keys, ids(0), torch.rand(0), torch.zeros(3 * len(keys)).int())
    actual = exported(halves, "towers").module()(*halves.lookup(features))
    torch.testing.assert_close(actual, originals["towers"](features))


def test_hooks_changes_in_place_and_masked_ids_are_kept(build):
    def forward(self, chosen, features):
        chosen += 1
        rows = self.first(chosen % 30).mul_(2)
        result = torch.zeros_like(rows)
        result[chosen > 15] = self.second(chosen[chosen > 15] - 15)
        return rows + result + self.pooled.start(features).wait()["a"]

    local, remote = build(lambda self, chosen, features: forward(self, chosen, features))
    local.pooled.start = lambda features: type(
        "Done", (), {"wait": lambda _: local.pooled(features)}
    )()
    for model in (local, remote):
        model.first.register_forward_pre_hook(lambda module, given: (given[0] // 2,))
        model.second.register_forward_hook(lambda module, given, rows: rows + 1)
    halves = split(remote, (torch.tensor([1, 20, 25, 29]), kjt(4, 2)))
    chosen, features = ids(9), kjt(9, 3)
    before = chosen.clone()
    actual = halves.dense(*halves.lookup(chosen, features))
    assert chosen.equal(before)
    torch.testing.assert_close(actual, local(chosen, features))


def in_order(self, features):
    return torch.stack([self.first(each) * n for n, each in enumerate(features.values())]).sum(0)


def in_key_order(self, features):
    return self.pooled(features)["a"] * features.keys().index("a")


def clipped(self, history):
    return self.first(history).sum(1) if history.shape[1] < 10 else self.second(history).sum(1)


OTHER_ARGUMENTS = {
    "only the example has the argument x\\['b'\\]": (
        lambda self, x: self.first(x["a"]),
        ({"a": ids(4), "b": ids(4)},),
        ({"a": ids(4)},),
    ),
    "scale must be 2": (lambda self, x, scale: self.first(x) * scale, (ids(4), 2), (ids(4), 3)),
    "reads all of features in order": (
        in_order,
        ({"a": ids(4), "b": ids(4)},),
        ({"b": ids(4), "a": ids(4)},),
    ),
    "keys must be \\['a', 'b', 'c'\\]": (in_key_order, (kjt(4, 2),), (kjt(4, 2, "cba"),)),
    "right only if history_dim1 < 10": (clipped, (ids(4, 3),), (ids(4, 10),)),
    "x has shape \\[4, 2\\]": (lambda self, x: self.first(x), (ids(4, 1),), (ids(4, 2),)),
    "x is torch.int64, but was torch.int32": (
        lambda self, x: self.first(x),
        (ids(4).int(),),
        (ids(4),),
    ),
    "outside|out of range|not a row": (
        lambda self, x: self.first(x) + self.second(x + 1),
        (ids(4) // 2,),
        (torch.tensor([1, 29]),),
    ),
}


@pytest.mark.parametrize("message", OTHER_ARGUMENTS)
def test_arguments_that_the_graph_is_not_right_for_are_refused(build, message):
    forward, example, other = OTHER_ARGUMENTS[message]
    halves = split(build(forward)[1], example)
    with pytest.raises(InvalidRequest, match=message):
        halves.lookup(*other)


def test_a_bound_on_a_length_reaches_the_exported_program(build):
    halves = split(build(clipped)[1], ids(4, 3))
    assert halves.conditions == ("history_dim1 < 10",)
    inputs = halves.lookup(ids(4, 3))
    program = torch.export.export(halves.dense, inputs, dynamic_shapes=halves.dynamic_shapes)
    program.module()(torch.rand(2, 9, 4))
    with pytest.raises((RuntimeError, AssertionError), match="9"):
        program.module()(torch.rand(2, 10, 4))


def test_a_default_may_be_given_or_left_out(build):
    local, remote = build(lambda self, x, mask=None, scale=1: self.first(x) * scale)
    x = ids(3)
    for example in [(ids(4),), (ids(4), None)]:
        halves = split(remote, example)
        for inputs in (halves.lookup(x), halves.lookup(x, None), halves.lookup(x, scale=1)):
            torch.testing.assert_close(halves.dense(*inputs), local(x))


@pytest.mark.parametrize("name", ["plain", "sequences"])
def test_halves_can_be_copied_and_pickled(originals, attached, name):
    halves, arguments = split(attached(name), arguments_for(name, 4)), arguments_for(name, 6, 2)
    for twin in (copy.deepcopy(halves), pickle.loads(pickle.dumps(halves))):
        torch.testing.assert_close(
            twin.dense(*twin.lookup(*arguments)), originals[name](*arguments)
        )
