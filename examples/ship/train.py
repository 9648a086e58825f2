"""Trains a small DLRM on generated clicks, and saves its tables and its dense layers apart.

python examples/ship/train.py DIRECTORY
"""

import sys
from pathlib import Path

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM

import shardbag.torch

USERS, ITEMS, HISTORY = 100, 500, 3


def make_model(device: str) -> DLRM:
    tables = [
        EmbeddingBagConfig(USERS, 16, "user", feature_names=["user"]),
        EmbeddingBagConfig(ITEMS, 16, "item", feature_names=["history"], pooling=PoolingType.MEAN),
    ]
    return DLRM(EmbeddingBagCollection(tables, device=torch.device(device)), 2, [16], [8, 1])


def make_batch(size: int) -> tuple[torch.Tensor, KeyedJaggedTensor]:
    users, history = torch.randint(USERS, (size,)), torch.randint(ITEMS, (size * HISTORY,))
    lengths = torch.tensor([1] * size + [HISTORY] * size)
    features = KeyedJaggedTensor(["user", "history"], torch.cat([users, history]), lengths=lengths)
    return torch.rand(size, 2), features


def train() -> DLRM:
    torch.manual_seed(0)
    model = make_model("cpu")
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    for _ in range(200):
        dense, features = make_batch(64)
        clicked = (features["user"].values() % 2).float()  # Users with odd ids click.
        logits = model(dense, features).squeeze(1)
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, clicked).backward()
        optimizer.step()
    return model.eval()


if __name__ == "__main__":
    directory, trained = Path(sys.argv[1]), train()
    version = shardbag.torch.export(trained, directory / "tables", report=print)
    torch.save({"state": trained.state_dict(), "version": version}, directory / "checkpoint.pt")
