"""Trains a DLRM on a Criteo click log, moves its tables to shardbag, and predicts through it.

    python examples/criteo.py train.txt models/criteo

The file is Criteo's own (tabs, no header: the label, 13 counts, 26 hex ids), or a CSV whose header
names Label, I1 to I13 and C1 to C26. Training needs ids that are rows, so it takes them modulo the
table's size. The served model is given the raw ids, and `ids="modulo"` does the same for it.
"""

import argparse
import csv
import math
import re
import sys
import tempfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

import shardbag
import shardbag.testing
import shardbag.torch

COUNTS = [f"I{number}" for number in range(1, 14)]
FEATURES = [f"C{number}" for number in range(1, 27)]
COLUMNS = ["Label", *COUNTS, *FEATURES]
DIM, BATCH_SIZE, NO_ID = 16, 256, -1


class Clicks(NamedTuple):
    labels: Tensor
    dense: Tensor
    ids: Tensor
    """`[samples, 26]` raw ids, with NO_ID for an empty cell."""

    def take(self, samples: Tensor) -> "Clicks":
        return Clicks(*(column[samples] for column in self))

    def features(self, modulo: int | None = None) -> KeyedJaggedTensor:
        is_present = self.ids.T != NO_ID
        values = self.ids.T[is_present]
        values = values if modulo is None else values % modulo
        return KeyedJaggedTensor(FEATURES, values, lengths=is_present.flatten().int())


def read_clicks(path: Path, limit: int) -> Clicks:
    labels, dense, ids = [], [], []
    for line, cells in islice(read_rows(path), limit):
        values = [parse(name, cell, line) for name, cell in zip(COLUMNS, cells, strict=True)]
        labels.append(float(values[0]))
        dense.append([math.log1p(max(count, 0)) for count in values[1 : 1 + len(COUNTS)]])
        ids.append(values[1 + len(COUNTS) :])
    if len(labels) < 10:
        raise ValueError(f"it has {len(labels)} samples, and at least 10 are needed")
    return Clicks(torch.tensor(labels), torch.tensor(dense), torch.tensor(ids))


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each sample's line number, and its cells in the order of COLUMNS."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        start = list(islice(file, 20))
        reader = csv.reader(chain(start, file), delimiter=max("\t,;", key="".join(start).count))
        names = None
        for row in reader:
            if not any(cells := [cell.strip() for cell in row]):
                continue
            if names is None:
                is_header = "c1" in map(str.lower, cells)
                names = [name.lower() for name in (cells if is_header else COLUMNS)]
                if wrong := [name for name in COLUMNS if names.count(name.lower()) != 1]:
                    raise ValueError(f"its header must name column {wrong[0]} once")
                names += [cell for cell in cells[len(names) :] if not cell]  # Trailing separators.
                places = [names.index(name.lower()) for name in COLUMNS]
                if is_header:
                    continue
            if len(cells) != len(names):
                raise ValueError(
                    f"line {reader.line_num} has {len(cells)} columns, not {len(names)}; "
                    "a sample is a label, 13 counts and 26 ids"
                )
            yield reader.line_num, [cells[place] for place in places]


def parse(column: str, cell: str, line: int) -> int:
    if column == "Label":
        pattern, wanted = r"[01](\.0)?", "0 or 1"
    elif column in COUNTS:
        pattern, wanted = r"([-+]?[0-9]+(\.0)?)?", "a whole number"
    else:
        pattern, wanted = r"[0-9a-fA-F]{0,15}", "an id of up to 15 hex digits"
    if not re.fullmatch(pattern, cell):
        raise ValueError(f"line {line}, column {column}: {cell!r} is not {wanted}")
    if column in FEATURES:
        return int(cell, 16) if cell else NO_ID
    return int(cell.removesuffix(".0") or 0)


def make_model(rows: int, device: str) -> Any:
    tables = [
        EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=DIM, feature_names=[name])
        for name in FEATURES
    ]
    collection = EmbeddingBagCollection(tables, device=torch.device(device))
    return DLRM(collection, len(COUNTS), [32, DIM], [32, 1])


def train(model: nn.Module, clicks: Clicks, rows: int, epochs: int) -> None:
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.02)
    for epoch in range(1, epochs + 1):
        total = 0.0
        for samples in torch.split(torch.randperm(len(clicks.labels)), BATCH_SIZE):
            batch = clicks.take(samples)
            logits = model(batch.dense, batch.features(modulo=rows)).flatten()
            loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            total += loss.item() * len(samples)
        print(f"Epoch {epoch}: log loss {total / len(clicks.labels):.4f}")


@torch.no_grad()
def predict(model: nn.Module, clicks: Clicks, modulo: int | None) -> Tensor:
    batches = map(clicks.take, torch.split(torch.arange(len(clicks.labels)), BATCH_SIZE))
    return torch.cat([model(each.dense, each.features(modulo)).flatten() for each in batches])


def run(clicks: Clicks, model_dir: str, rows: int, epochs: int, shards: int) -> None:
    samples = torch.arange(count := len(clicks.labels))
    training, held_out = map(clicks.take, samples.tensor_split([count * 9 // 10]))
    print(f"Read {count} samples, {int(clicks.labels.sum())} of them clicks")
    torch.manual_seed(0)
    trained = make_model(rows, "cpu")
    train(trained, training, rows, epochs)
    version = shardbag.torch.export(trained, model_dir, ids="modulo")
    print(f"Exported version {version} to {model_dir}")

    # In production this is `shardbag serve`, and what follows is another program.
    with shardbag.testing.serve(model_dir, shards=shards) as address:
        served = make_model(rows, "meta")
        shardbag.torch.attach(served, address, version=version)
        served.load_state_dict(trained.state_dict())
        logits = predict(served, held_out, modulo=None)

    difference = float((logits - predict(trained, held_out, modulo=rows)).abs().max())
    loss = nn.functional.binary_cross_entropy_with_logits(logits, held_out.labels)
    print(f"Served {len(logits)} held-out samples from {shards} shards: log loss {loss:.4f}")
    print("First click probabilities:", *(f"{p:.4f}" for p in logits[:5].sigmoid()))
    print(f"Largest difference from the trained model's logits: {difference:.1e}")
    if not difference <= 1e-4:
        sys.exit("error: the served model does not match the trained one")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="a Criteo click log, with labels")
    parser.add_argument("model_dir", nargs="?", help="where to export; by default, nothing is kept")
    parser.add_argument("--samples", type=positive, default=100_000, help="read at most this many")
    parser.add_argument("--rows", type=positive, default=10_000, help="rows in each table")
    parser.add_argument("--epochs", type=positive, default=1)
    parser.add_argument("--shards", type=positive, default=2)
    options = parser.parse_args()
    try:
        clicks = read_clicks(options.file, options.samples)
    except UnicodeDecodeError:
        sys.exit(f"error: {options.file} is not UTF-8 text; unpack it, or save it as UTF-8")
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"error: cannot read {options.file}: {error}")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            model_dir = options.model_dir or f"{scratch}/criteo"
            run(clicks, model_dir, options.rows, options.epochs, options.shards)
    except shardbag.Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
