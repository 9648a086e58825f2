"""Models to ship, each with a function that makes its arguments for any batch size and length."""

from collections import namedtuple

import torch
from torch import nn
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.basic.initializers import RandomNormal
from torch_rechub.models.matching import DSSM
from torch_rechub.models.ranking import DIN, DeepFM
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN
from torchrec.modules.regroup import KTRegroupAsDict

from tests.torch.zoo import TwoTower, bags, random_kjt, sequences

ROWS = 30


def ids(*shape):
    return torch.randint(ROWS, shape)


def kjt(size, length, keys=("a", "b", "c"), weighted=False):
    """Bags of up to `length` ids."""
    lengths = torch.randint(length + 1, (size * len(keys),), dtype=torch.int32)
    lengths[::size] = length
    count = int(lengths.sum())
    return KeyedJaggedTensor(
        list(keys), ids(count), torch.rand(count) if weighted else None, lengths
    )


def _collection():
    return bags(("ta", ROWS, 8, ["a"], "SUM"), ("tb", ROWS, 8, ["b", "c"], "MEAN"))


def _dense_and_kjt(size, length):
    return torch.rand(size, 4), kjt(size, length)


def _sparse(name):
    return SparseFeature(name, ROWS, 8, initializer=RandomNormal(0, 1))


def _history(pooling):
    return SequenceFeature("history", ROWS, 8, pooling, shared_with="item", padding_idx=0)


def _deepfm():
    fields = [_sparse(f"field{n}") for n in range(3)]
    return DeepFM([DenseFeature("price"), *fields], fields, {"dims": [8], "dropout": 0.2})


def _fields(size, length):
    return ({"price": torch.rand(size)} | {f"field{n}": ids(size) for n in range(3)},)


def _user_and_item(size, length):
    return ({"user": ids(size), "item": ids(size), "history": ids(size, length)},)


class Sequences(nn.Module):
    """Reads its KJT by key, and pads a sequence to the batch's longest."""

    def __init__(self):
        super().__init__()
        self.clicks = sequences(("s1", ROWS, 4, ["a"]), ("s2", ROWS, 4, ["b"]), need_indices=True)
        self.scored = bags(("scored", ROWS, 4, ["c"], "SUM"), weighted=True)
        self.attention = nn.Linear(4, 1)

    def forward(self, features):
        rows = self.clicks(features)
        padded = rows["a"].to_padded_dense()
        attended = (self.attention(padded).tanh() * padded).sum(1)
        recent = rows["b"].to_padded_dense(2, padding_value=1.0).prod(1)
        count = features["b"].lengths()[:, None]
        return {"score": attended + recent * count, "parts": [self.scored(features)["c"], count]}


class Plain(nn.Module):
    """Plain modules, with lists for arguments, one table used twice, and ids that it computes."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ROWS, 4)
        self.tags = nn.EmbeddingBag(ROWS, 4, mode="mean", padding_idx=3)
        self.scored = nn.EmbeddingBag(ROWS, 4, mode="sum")
        self.crossed = nn.Embedding(ROWS, 4)
        self.register_buffer("factor", torch.tensor(7))

    def forward(self, pair, bags, scale=1):
        item, history = pair
        flat = self.items(history.view(-1)).view(item.shape[0], -1, 4).mean(1)
        crossed = self.crossed((item * self.factor + history[:, 0]) % ROWS)
        scored = self.scored(bags["values"], bags["offsets"], bags["weights"])
        return scale * self.items(item) * flat + self.tags(history) + crossed + scored


def _plain_arguments(size, length):
    jagged = kjt(size, length, ["f"], weighted=True)
    offsets = jagged.offsets()[:-1].long()
    bags = {"values": jagged.values(), "offsets": offsets, "weights": jagged.weights()}
    return [ids(size), ids(size, length)], bags, 2


class Staged(nn.Module):
    """The ids of its last two modules depend on the rows of its first two."""

    def __init__(self):
        super().__init__()
        self.user, self.context, self.cluster, self.bias = (nn.Embedding(ROWS, 4) for _ in range(4))
        self.choose = nn.Linear(4, ROWS)

    def forward(self, user, context):
        query = self.user(user) + self.context(context)
        chosen = self.choose(query).argmax(1)
        return (query * self.cluster(chosen) + self.bias(chosen // 2)).sum(1)


Scores = namedtuple("Scores", "first second")


class Regrouping(nn.Module):
    """Builds a KJT of its own, and regroups two collections' outputs with FBGEMM's operators."""

    def __init__(self):
        super().__init__()
        self.given, self.built = _collection(), bags(("td", ROWS, 4, ["d"], "SUM"))
        self.regroup = KTRegroupAsDict([["d", "a"], ["c", "b"]], ["left", "right"])

    def forward(self, features, extra):
        own = KeyedJaggedTensor(["d"], extra, lengths=torch.ones_like(extra))
        pooled = [self.given(features), self.built(own)]
        first, _ = KeyedTensor.regroup(pooled, [["c", "d"], ["b", "a"]])
        return Scores(first, self.regroup(pooled)["left"])


FOREIGN = {
    "dlrm": (lambda: DLRM(_collection(), 4, [8], [4, 1]), _dense_and_kjt),
    "dlrm_dcn": (lambda: DLRM_DCN(_collection(), 4, [8], [4, 1], 2, 3), _dense_and_kjt),
    "torchrec_deepfm": (lambda: SimpleDeepFMNN(4, _collection(), 8, 4), _dense_and_kjt),
    "deepfm": (_deepfm, _fields),
    "din": (
        lambda: DIN([_sparse("user")], [_history("concat")], [_sparse("item")], {"dims": [8]}, {}),
        _user_and_item,
    ),
    "dssm": (
        lambda: DSSM(
            [_sparse("user"), _history("mean")], [_sparse("item")], {"dims": [8]}, {"dims": [8]}
        ),
        _user_and_item,
    ),
}
MODELS = FOREIGN | {
    "towers": (TwoTower, lambda size, length: (random_kjt(length, size),)),
    "sequences": (Sequences, lambda size, length: (kjt(size, length, weighted=True),)),
    "plain": (Plain, _plain_arguments),
    "staged": (Staged, lambda size, length: (ids(size), ids(size))),
    "regrouping": (Regrouping, lambda size, length: (kjt(size, length), ids(size))),
}
STAGES = dict.fromkeys(MODELS, 1) | {"staged": 2}


def make_models():
    torch.manual_seed(0)
    return nn.ModuleDict({name: make() for name, (make, _) in MODELS.items()}).eval()


def arguments_for(name, size, length=3):
    torch.manual_seed(100 * size + length)
    return MODELS[name][1](size, length)
