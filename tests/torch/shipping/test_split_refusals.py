"""A model whose halves could differ from it is refused, with the module and the reason."""

import pytest
import torch
from torch import nn
from torchrec import KeyedJaggedTensor

from shardbag import Error, InvalidModel
from shardbag.torch import split
from tests.torch.shipping.models import arguments_for, ids, kjt


class Gate(nn.Module):
    def forward(self, rows):
        return rows if rows.sum() > 0 else -rows


def counting(self, x):
    self.steps += 1
    return self.first(x) * self.steps


def counting_in_python(self, x):
    type(self).count = getattr(self, "count", 0) + 1
    return self.first(x) * self.count


def hashing_in_place(self, features):
    features["a"].values().remainder_(7)
    return self.pooled(features).values()


def empty_history(self, features):
    rows = self.jagged(features)["a"]
    if rows.values().shape[0] == 0:
        return torch.ones(4)
    return rows.values().sum(0)


def dense_to_jagged(self, features):
    rows = self.jagged(features)["a"]
    return torch.ops.fbgemm.dense_to_jagged(rows.to_padded_dense(2), [rows.offsets()])[0]


X, KJT = torch.tensor([1, 9, 4, 2]), kjt(4, 2)
ONE_ID = KeyedJaggedTensor(["a"], ids(1), lengths=torch.tensor([0, 1, 0]))
REFUSED = {
    "on a tensor's values": (lambda self, x: self.first(x if x.max() > 3 else x + 1), X),
    "numpy": (lambda self, x: self.first(torch.from_numpy(x.numpy() % 7)), X),
    "batch size would be fixed": (lambda self, x: torch.stack([self.first(i) for i in x]), X),
    "at least 2 samples": (lambda self, x: self.first(x), ids(1)),
    "on the batch size .*100": (lambda self, x: self.first(x) * (2 if x.shape[0] > 100 else 1), X),
    "whether batch is 1": (lambda self, x: self.first(x) * (2 if x.shape[0] == 1 else 1), X),
    "whether .*a_values_dim0 is 0": (empty_history, KJT),
    "whether x_dim1 is 1": (lambda self, x: self.first(x) * (x.size(1) > 1 and 2), ids(4, 3)),
    "whether x_dim1 is 0": (lambda self, x: self.first(x) * (2 if x.numel() else 1), ids(4, 3)),
    "is 1 and .* is 1": (lambda self, x: self.first(x) * (2 if x.numel() == 1 else 1), ids(4, 3)),
    r"fixed at .*py:\d+.*x.size.0. for len": (lambda self, x: self.first(x).view(len(x), 4), X),
    "would always have 1 ids": (empty_history, ONE_ID),
    "changes 'steps'": (counting, X),
    "keeps state in Python|another result": (counting_in_python, X),
    "ids depend on aten.rand": (lambda self, x: self.first(torch.randint_like(x, 30)), X),
    "changes features in place": (hashing_in_place, KJT),
    "would need FBGEMM": (dense_to_jagged, KJT),
    "returns a KeyedTensor": (lambda self, features: self.pooled(features), KJT),
    "argument x is a set": (lambda self, x: self.first(torch.tensor(list(x))), {1, 2}),
    "asked the service for no rows": (lambda self, x: x + 1, X),
    "TypeError": (lambda self, x, y: self.first(x), X),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_split_exactly_is_refused(build, reason):
    forward, example = REFUSED[reason]
    remote = build(forward)[1]
    with pytest.raises(InvalidModel, match=f"cannot split this Built.*({reason})"):
        split(remote, (example,))
    assert remote.steps == 0


def test_the_refusal_names_the_inner_module_and_the_line(build):
    remote = build(lambda self, x: self.gate(self.first(x)))[1]
    remote.gate = Gate()
    with pytest.raises(
        InvalidModel, match=r"'gate' \(Gate\) at .*test_split_refusals.py:\d+: it branches"
    ):
        split(remote, X)


def test_a_model_in_training_mode_is_refused_and_left_as_it_was(build):
    remote = build(lambda self, x: self.norm(self.first(x)))[1].train()
    state = torch.get_rng_state()
    with pytest.raises(InvalidModel, match=r"changes 'norm\..*eval\(\)"):
        split(remote, X)
    assert not remote.norm.running_mean.any() and remote.norm.num_batches_tracked == 0
    assert torch.get_rng_state().equal(state)


def test_a_model_that_is_not_attached_is_refused(originals):
    with pytest.raises(InvalidModel, match="attach it first"):
        split(originals["dlrm"], arguments_for("dlrm", 4))


def test_the_error_for_tracing_points_to_split(attached):
    with pytest.raises(Error, match=r"shardbag\.torch\.split"):
        torch.export.export(attached("staged"), arguments_for("staged", 4))


def test_a_check_that_only_raises_is_no_branch(build):
    def forward(self, x):
        assert x.size(1) > 0
        if x.size(1) == 0:
            raise ValueError("no history")
        return self.first(x)

    local, remote = build(forward)
    halves = split(remote, ids(4, 3))
    torch.testing.assert_close(halves.dense(*halves.lookup(x := ids(1, 1))), local(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformers_that_torch_cannot_export_as_they_run_get_advice(build):
    def padded(self, x):
        return self.encoder(self.first(x), src_key_padding_mask=x == 0).mean(1)

    def causal(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.size(1))
        return self.encoder(self.first(x), mask=mask)

    for forward, advice in [(padded, "enable_nested_tensor=False"), (causal, "pass is_causal")]:
        remote = build(forward)[1]
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        remote.encoder = nn.TransformerEncoder(layer, 1).eval()
        with pytest.raises(InvalidModel, match=advice):
            split(remote, torch.tensor([[1, 2, 3], [4, 0, 0]]))


def test_dropout_that_is_left_on_is_warned_of(build):
    remote = build(lambda self, x: self.drop(self.first(x)))[1].train()
    with pytest.warns(RuntimeWarning, match="random numbers in 'drop'"):
        split(remote, X)
