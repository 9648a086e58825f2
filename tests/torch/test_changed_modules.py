"""Modules that no longer compute their class's plain lookup, and those that only look so."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.ao.nn import qat
from torch.ao.quantization import default_embedding_qat_qconfig
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import prune

from shardbag import Error
from shardbag.torch import attach, export
from tests.torch.zoo import (
    RAW_IDS,
    assert_same,
    bags,
    make_zoo,
    one_each,
    position_weighted,
    random_kjt,
    sequences,
    zch,
)

TABLE = ("t", 10, 4, ["f"], "SUM")
# Each gives a module, and the path in it of the one to change.
PLACES = {
    "embedding": lambda: (nn.Embedding(10, 4), ""),
    "bag": lambda: (nn.EmbeddingBag(10, 4), ""),
    "inner bag": lambda: (bags(TABLE), "embedding_bags.t"),
    "inner embedding": lambda: (sequences(TABLE[:4]), "embeddings.t"),
    "bag in ZCH": lambda: (zch(bags(TABLE)), "_embedding_module.embedding_bags.t"),
    "collection": lambda: (bags(TABLE), ""),
    "wrapped collection": lambda: (position_weighted("t"), "_embedding_bag_collection"),
    "processors": lambda: (position_weighted("t"), "_feature_processors"),
    "one processor": lambda: (position_weighted("t", False), "_feature_processors.item"),
    "maps": lambda: (zch(bags(TABLE)), "_managed_collision_collection"),
    "one map": lambda: (
        zch(bags(TABLE)),
        "_managed_collision_collection._managed_collision_modules.t",
    ),
}
WITH_WEIGHT = list(PLACES)[:5]
INNER = [place for place in PLACES if place not in ("embedding", "bag", "collection")]


def changed(place, change):
    module, path = PLACES[place]()
    change(module.get_submodule(path))
    return nn.ModuleDict({"odd": module})


def assert_refused(model, cause, tmp_path):
    """Both refuse before they use the directory or the address."""
    for call in (lambda: export(model, tmp_path), lambda: attach(model, "127.0.0.1:1")):
        with pytest.raises(Error, match=f"'odd'.*{cause}"):
            call()
    assert not list(tmp_path.iterdir())


def double_forward(module):
    original = module.forward
    module.forward = lambda *ids, **options: original(*ids, **options) * 2


@pytest.mark.parametrize("place", PLACES)
def test_a_forward_on_the_instance_is_refused(tmp_path, place):
    assert_refused(changed(place, double_forward), "forward is replaced", tmp_path)


def derive(module, **members):
    module.__class__ = type("Derived", (type(module),), members)


def wrap_as_accelerate_does(module):
    module._hf_hook, module._old_forward = object(), module.forward
    partial = functools.partial(lambda module, *ids: module._old_forward(*ids), module)
    module.forward = functools.update_wrapper(partial, module._old_forward)


class Noisy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result + 1 if func.__name__.startswith("embedding") else result


CHANGES = {
    "overrides the __call__": lambda m: derive(m, __call__=lambda *_: 0),
    "overrides the _call_impl": lambda m: derive(m, _call_impl=lambda *_: 0),
    "_call_impl is replaced": lambda m: setattr(m, "_call_impl", lambda *_: 0),
    "_compiled_call_impl": lambda m: setattr(m, "_compiled_call_impl", lambda *_: 0),
    "accelerate": wrap_as_accelerate_does,
    "a property": lambda m: derive(m, weight=property(lambda m: m._parameters["weight"] * 2)),
    "pruning": lambda m: prune.l1_unstructured(m, "weight", 0.5),
    "parametrization": nn.utils.parametrizations.weight_norm,
    "is a Noisy": lambda m: setattr(m, "weight", nn.Parameter(m.weight.data.as_subclass(Noisy))),
    "max_norm": lambda m: setattr(m, "max_norm", 0.1),
}


@pytest.mark.parametrize("place", WITH_WEIGHT)
@pytest.mark.parametrize("cause", CHANGES)
def test_other_changes_are_refused_wherever_the_table_is(tmp_path, cause, place):
    assert_refused(changed(place, CHANGES[cause]), cause, tmp_path)


def test_a_patched_class_or_map_is_refused(tmp_path, monkeypatch):
    model = changed("one map", lambda module: setattr(module, "remap", lambda ids: ids))
    assert_refused(model, "remap is replaced", tmp_path)

    original = nn.EmbeddingBag.forward
    patch = functools.wraps(original)(lambda *ids, **options: original(*ids, **options) * 2)
    monkeypatch.setattr(nn.EmbeddingBag, "forward", torch.no_grad()(patch))
    assert_refused(nn.ModuleDict({"odd": bags(TABLE)}), "EmbeddingBag.forward is patch", tmp_path)


@pytest.mark.parametrize(
    ("cause", "inner"),
    [
        ("pooling = mean", lambda: nn.EmbeddingBag(10, 4, include_last_offset=True)),
        ("shape = .11, 4", lambda: nn.EmbeddingBag(11, 4, mode="sum", include_last_offset=True)),
        ("include_last_offset", lambda: nn.EmbeddingBag(10, 4, mode="sum")),
        ("padding_idx", lambda: nn.EmbeddingBag(10, 4, mode="sum", padding_idx=0)),
        ("it is a Linear", lambda: nn.Linear(4, 10)),
        ("overrides", lambda: qat.EmbeddingBag(10, 4, qconfig=default_embedding_qat_qconfig)),
    ],
)
def test_a_replaced_inner_module_is_refused(tmp_path, cause, inner):
    model = nn.ModuleDict({"odd": bags(TABLE)})
    model.odd.embedding_bags["t"] = inner()
    assert_refused(model, f"table 't'.*{cause}", tmp_path)


def test_inner_modules_in_another_order_are_refused(tmp_path):
    model = nn.ModuleDict({"odd": bags(TABLE, ("u", 10, 4, ["g"], "SUM"))})
    model.odd.embedding_bags["t"] = model.odd.embedding_bags.pop("t")
    assert_refused(model, r"modules for \['u', 't'\]", tmp_path)


@pytest.mark.parametrize("place", INNER)
def test_an_inner_hook_that_gives_another_output_is_refused(tmp_path, place):
    def rebuild(module, ids, output):
        return copy.copy(output)

    model = changed(place, lambda module: module.register_forward_hook(rebuild, always_call=True))
    assert_refused(model, "hook 'rebuild'", tmp_path)


def test_inner_hooks_that_work_in_place_are_refused_and_change_nothing(tmp_path):
    def shift(module, arguments, options):
        options["input"] = (options["input"] + 1) % 10

    def rescale(module, arguments):
        module.weight.data.mul_(2)

    model = changed("inner bag", lambda m: m.register_forward_pre_hook(shift, with_kwargs=True))
    assert_refused(model, "not the plain lookup of table 't'.*hook 'shift'", tmp_path)

    model = changed("inner bag", lambda module: module.register_forward_pre_hook(rescale))
    before = copy.deepcopy(model.state_dict())
    assert_refused(model, "writes to its own tensors", tmp_path)
    assert_same_state(model.state_dict(), before)
    with pytest.raises(Error, match=r"hook 'rescale'.*meta device"):
        attach(model.to("meta"), "127.0.0.1:1")


@pytest.mark.parametrize("place", ["embedding", "inner bag"])
def test_a_global_hook_is_refused_only_if_it_changes_results(tmp_path, place):
    def double(module, ids, rows):
        return 2 * rows if isinstance(module, nn.Embedding | nn.EmbeddingBag) else None

    model = changed(place, lambda module: None)
    with register_module_forward_hook(double):
        assert_refused(model, "global module hook 'double'", tmp_path)
    with register_module_forward_hook(lambda *_: None):
        assert export(model, tmp_path) == 1


@pytest.mark.parametrize("place", PLACES)
def test_the_backstop_sees_what_no_rule_does(tmp_path, monkeypatch, place):
    model = changed(place, lambda module: None)
    for name in ("embedding", "embedding_bag"):
        original = getattr(nn.functional, name)
        monkeypatch.setattr(nn.functional, name, lambda *a, f=original: f(*a) * 1.001)
    with pytest.raises(Error, match=r"'odd'.*not the plain lookup"):
        export(model, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_backstop_allows_for_rounding(tmp_path, dtype):
    model = nn.ModuleDict({"bag": nn.EmbeddingBag(99, 64), "all": bags(TABLE, weighted=True)})
    with warnings.catch_warnings(action="error"):
        assert export(model.to(dtype), tmp_path, dtype="fp32") == 1


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_export_leaves_the_model_as_it_was(tmp_path):
    def count(module, ids, rows):
        module.calls += 1 + torch.rand(()).long()

    model = make_zoo().train().requires_grad_()
    model["unused"] = zch(bags(("a", 9, 4, ["user"], "SUM"), ("b", 9, 4, ["item"], "SUM")))
    model["used"] = copy.deepcopy(model["unused"])
    model["used"](random_kjt())
    inner = model.hashed.embedding_bags["hashed"].eval()
    inner.register_buffer("calls", torch.tensor(0))
    inner.register_forward_hook(count)
    twin, random_state = copy.deepcopy(model), torch.get_rng_state()

    with warnings.catch_warnings(action="error"):
        export(model, tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_same_state(model.state_dict(), twin.state_dict())
    assert [each.training for each in model.modules()] == [m.training for m in twin.modules()]
    assert all(weight.grad is None for weight in model.parameters())
    # A ZCH collection keeps the key order of its first input, and a history of ids.
    for name, kjt in (("unused", random_kjt()), ("used", random_kjt()), ("zch", one_each(RAW_IDS))):
        assert_same(model[name](kjt)[0], twin[name](kjt)[0])


@pytest.mark.parametrize("place", PLACES)
def test_harmless_changes_are_exported(tmp_path, place):
    def change(module):
        module.forward = module.forward  # As accelerate leaves it, once its hook is removed.
        module.forward = torch.compile(module.forward, backend="eager")
        module.compile(backend="eager")
        module.register_forward_hook(lambda module, ids, output: output)
        module.register_forward_pre_hook(lambda module, *inputs: inputs, with_kwargs=True)

    with warnings.catch_warnings(action="error"):
        assert export(changed(place, change), tmp_path) == 1
