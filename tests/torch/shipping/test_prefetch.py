"""`attach(example=...)`: one call for each stage, and right rows whatever becomes of the guess."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from shardbag import InvalidModel, InvalidRequest
from shardbag.torch import attach
from tests.torch.shipping.models import MODELS, STAGES, arguments_for, ids, kjt
from tests.torch.zoo import assert_same, random_kjt


def calls_for(client, local, remote, *arguments, **options):
    """How many calls the attached model makes to give what the local one does."""
    client.calls, given = 0, copy.deepcopy((arguments, options))
    torch.manual_seed(1)
    actual = remote(*arguments, **options)
    after = torch.get_rng_state()
    torch.manual_seed(1)
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(local(*given[0], **given[1])))
    assert torch.get_rng_state().equal(after)
    for ours, theirs in zip(arguments, given[0], strict=True):
        assert not isinstance(ours, torch.Tensor) or ours.equal(theirs)
    return client.calls


class Runs(nn.ModuleDict):
    """All the models, with a forward that runs one of them."""

    def __init__(self, models, name):
        super().__init__(models)
        self.name = name

    def forward(self, *arguments):
        return self[self.name](*arguments)


@pytest.fixture
def whole(originals, client):
    def make(name):
        return attach(Runs(copy.deepcopy(originals), name), client, example=arguments_for(name, 4))

    return make


@pytest.mark.parametrize("name", MODELS)
def test_a_pass_makes_one_call_for_each_stage_at_any_size(originals, client, whole, name):
    remote = whole(name)
    for size, length in [(4, 3), (1, 1), (17, 6)]:
        arguments = arguments_for(name, size, length)
        assert calls_for(client, originals[name], remote, *arguments) == STAGES[name]


def test_variable_batches_are_joined_too(build, client):
    def forward(self, features, other):
        pooled = [self.pooled(each).values() for each in (features, other)]
        return *pooled, self.jagged(features)["a"].values()

    models = build(forward, example=(kjt(4, 2), kjt(4, 2)))
    variable = [random_kjt(seed, keys=["b", "a"], sizes=[6, 2 + seed]) for seed in (0, 1)]
    # The two tables of feature "a" have different ids in all, so they cannot share a request.
    assert calls_for(client, *models, *variable) == 2
    assert calls_for(client, *models, variable[0], variable[0]) == 1


@dataclass
class Batch:
    columns: dict
    features: object


def in_place(self, x):
    rows = self.first(x)
    x[:] = x // 2
    x.add_(1)
    return rows.mul_(2) + self.first(x) + self.second(x)


def with_a_counter(self, x):
    self.steps += 1
    return self.first((x + self.steps) % 30) + self.second(x)


def same_ids_twice(self, x):
    return self.first(x).zero_() + self.first(x) + self.second(x)


def sizes(self, x):
    positions = torch.arange(x.size(1)).expand(x.shape[0], -1)
    return self.first(x.reshape(len(x) * 1, -1)) + self.second(positions)


def positions(self, x):
    rows = self.first(x) * 2
    return (
        rows
        + self.second(torch.arange(rows.size(1)))
        + self.second(torch.arange(rows.shape[0]))[:, None]
    )


def by_key(self, batch):
    lone = self.bag(batch.features["b"].values(), batch.features["b"].offsets()[:-1].long())
    return lone + self.first(batch.columns["x"]) + self.pooled(batch.features.split([1, 2])[0])["a"]


def after_a_branch(self, x):
    rows = self.first(x) + self.second(x)
    return rows if rows.sum() > 0 else -rows


ONE_CALL = {
    "columns": (
        lambda self, x: self.first(x[:, 0].long()) + self.second(x[:, 1].long()),
        lambda n: ids(n, 2).float(),
    ),
    "in place": (in_place, ids),
    "a counter": (with_a_counter, ids),
    "the same ids twice": (same_ids_twice, ids),
    "sizes": (sizes, lambda n: ids(n, n + 1)),
    "positions": (positions, lambda n: ids(n, n + 1)),
    "objects and keys": (by_key, lambda n: Batch({"x": ids(n)}, kjt(n, 3))),
    "a branch on values": (after_a_branch, ids),
    "unequal bags": (
        lambda self, x: self.bag(x[:1]) + self.bag(x) + self.first(x[0]).sum(0),
        lambda n: ids(n, 3),
    ),
    "one feature of two tables": (
        lambda self, x: (self.pooled(x).values(), self.jagged(x)["a"].values()),
        lambda n: kjt(n, 3),
    ),
}


@pytest.mark.parametrize("case", ONE_CALL)
def test_ids_are_worked_out_however_the_model_does_it(build, client, case):
    forward, argument = ONE_CALL[case]
    local, remote = build(forward, example=(argument(4),))
    for size in (7, 2):
        assert calls_for(client, local, remote, argument(size)) == 1
    assert remote.steps == local.steps


def branching(self, x, mode):
    if mode == "other":
        return self.second(x % 7) + self.first(x % 5)
    return self.first(x) + self.second(x)


def through_numpy(self, x):
    return self.first(torch.from_numpy(x.numpy() % 7)) + self.second(x) + self.bag(x[:, None])


def random_ids(self, x):
    return self.first(torch.randint_like(x, 30)) + self.drop(self.second(x)) + self.bag(x[:, None])


def changed_unseen(self, x):
    x.numpy()[:] //= 2
    return self.first(x) + self.second(x)


def test_a_branch_that_the_example_did_not_take_gives_right_rows(build, client):
    local, remote = build(branching, example=(ids(4), "usual"))
    x = torch.tensor([8, 9, 20])
    assert calls_for(client, local, remote, mode="usual", x=x) == 1
    assert calls_for(client, local, remote, x, "other") == 3
    # The guess has ids outside the tables, and is not even sent.
    assert calls_for(client, local, remote, x + 1000, "other") == 2


@pytest.mark.parametrize("forward", [through_numpy, random_ids, changed_unseen])
def test_ids_that_cannot_be_guessed_are_asked_for_apart(build, client, forward):
    local, remote = build(forward, example=torch.tensor([1, 2, 3]))
    calls = calls_for(client, local.train(), remote.train(), torch.tensor([8, 9, 20]))
    assert calls == (3 if forward is changed_unseen else 2)


def test_a_guess_that_cannot_even_be_computed_fails_nothing(build, client):
    def forward(self, x):
        return self.first(x[:, 2]) + self.second(x[:, 1]) if x.dim() == 2 else self.first(x)

    assert calls_for(client, *build(forward, example=ids(4, 3)), ids(4)) == 1


def test_a_bad_id_gives_its_own_modules_error(build):
    _, remote = build(lambda self, x, y: self.first(x) + self.second(y), example=(ids(2), ids(2)))
    with pytest.raises(InvalidRequest, match="second"):
        remote(ids(2), torch.tensor([1, 30]))


def test_an_example_that_has_one_tensor_in_two_places_does_not_confuse_them(build, client):
    x = ids(4)
    models = build(lambda self, x, y: self.first(x) + self.second(y), example=(x, x))
    assert calls_for(client, *models, torch.tensor([1]), torch.tensor([2])) == 1


def test_no_buffer_changes_and_no_hook_fires_twice(build, client):
    def forward(self, x):
        chosen = self.norm(self.first(x) + self.second(x)).argmax(1)
        return self.first(chosen) + self.second(chosen)

    local, remote = build(forward)
    fired, state = [], torch.get_rng_state()
    for model in (local.train(), remote.train()):
        model.first.register_forward_pre_hook(lambda module, given: (given[0] // 2,))
    for module in (remote, remote.first, remote.norm):
        module.register_forward_hook(lambda module, *_: fired.append(module))
    attach(remote, client, example=torch.arange(4))
    assert torch.get_rng_state().equal(state) and not remote.norm.running_mean.any()

    fired.clear()
    assert calls_for(client, local, remote, ids(6)) == 2
    assert fired == [remote.first, remote.norm, remote.first, remote]
    torch.testing.assert_close(remote.norm.state_dict(), local.norm.state_dict())


def test_the_plan_outlives_inference_mode_threads_compiling_and_attaching_again(build, client):
    local, remote = build(after_a_branch, example=ids(4))
    attach(remote, client, version=1)
    with torch.inference_mode():
        assert calls_for(client, local, remote, ids(5)) == 1
    assert calls_for(client, local, torch.compile(remote, backend="eager"), ids(5)) == 1
    given = [ids(size) for size in range(1, 25)]
    with ThreadPoolExecutor(4) as threads:
        assert_same(torch.cat(list(threads.map(remote, given))), torch.cat(list(map(local, given))))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
)
@pytest.mark.parametrize("name", ["plain", "towers"])
def test_a_copy_connects_by_itself_and_still_makes_one_call(
    originals, client, whole, name, duplicate
):
    twin = duplicate(whole(name))
    client.close()
    own = twin.get_submodule("first").binding.service._client
    assert calls_for(own, originals[name], twin, *arguments_for(name, 6)) == 1


def test_an_example_that_the_model_cannot_take_is_an_error(build):
    with pytest.raises(InvalidModel, match=r"fails on the example.*TypeError"):
        build(branching, example=(ids(4),))
