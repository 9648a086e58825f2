"""The part that serves two trained DLRMs, and compares their sums and logits with torch's."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor
from torch.nn.functional import embedding_bag, linear

from benchmarks.gpu_check.fleet import run_command, start_fleet
from benchmarks.gpu_check.part import Check, Failed, Skipped, wait_until
from shardbag import Client, JaggedBatch

MODELS = ("movielens", "criteo")
_FILES = ("model.pt", "tables.yaml", "requests.pt")
_TOLERANCES = {"sums": 1e-5, "logits": 1e-4}

_State = dict[str, Tensor]


def serve(check: Check) -> None:
    for path in (check.data / model / file for model in MODELS for file in _FILES):
        if not path.is_file():
            raise Skipped(f"there is no {path}; --data gives the folder of the trained models")
    root = check.scratch / check.name
    for name in MODELS:
        source = check.data / name
        run_command("import", source / "model.pt", root / name, "--config", source / "tables.yaml")
    # Row-wise, so that each shard's kernel pools some of every table.
    with start_fleet(check, f"--root={root}", "--sharding=row_wise") as fleet:
        with Client(fleet.address, timeout=30) as client:
            wait_until(lambda: set(client.models()) == set(MODELS), "both models are served")
        for name in MODELS:
            _compare(check, name, fleet.address)


def _compare(check: Check, name: str, address: str) -> None:
    source = check.data / name
    state = torch.load(source / "model.pt", weights_only=True)
    held_out = torch.load(source / "requests.pt", weights_only=True)
    expected = _pooled(source / "tables.yaml", state, held_out)
    values, lengths = held_out["values"].numpy(), held_out["lengths"].numpy()
    figures: dict[str, float] = {"samples": len(expected)}
    for mode in ("routed", "direct"):
        options = {"model": name, "direct": mode == "direct", "local_bytes": 0}
        with Client(address, timeout=60, **options) as client:
            pooled = client.lookup(JaggedBatch(held_out["keys"], values=values, lengths=lengths))
        served = torch.from_numpy(np.array(pooled.values))
        errors = {
            "sums": served - expected,
            "logits": _logits(state, held_out["dense"], served) - held_out["logits"].flatten(),
        }
        for what, error in errors.items():
            if not (worst := error.abs().max().item()) <= _TOLERANCES[what]:
                raise Failed(f"{name}'s {mode} {what} are wrong by up to {worst:.3g}")
            figures[f"largest_error_of_{mode}_{what}"] = worst
        check.record(**{name: figures})


def _pooled(config: Path, state: _State, held_out: dict[str, Any]) -> Tensor:
    """From the checkpoint, in float64 on the CPU."""
    lengths = held_out["lengths"].long().view(len(held_out["keys"]), -1)
    ids = held_out["values"].long().split(lengths.sum(1).tolist())
    columns = []
    for table in yaml.safe_load(config.read_text())["tables"]:
        rows = state[f"sparse_arch.embedding_bag_collection.embedding_bags.{table['name']}.weight"]
        for at in map(held_out["keys"].index, table["feature_names"]):
            offsets = lengths[at].cumsum(0) - lengths[at]
            columns.append(embedding_bag(ids[at], rows.double(), offsets, mode=table["pooling"]))
    return torch.cat(columns, dim=1)


def _logits(state: _State, dense: Tensor, pooled: Tensor) -> Tensor:
    """The rest of a DLRM with two layers below and two above, so that TorchRec is not needed."""

    def layer(name: str, inputs: Tensor) -> Tensor:
        return linear(inputs, state[f"{name}.weight"], state[f"{name}.bias"])

    for at in range(2):
        dense = layer(f"dense_arch.model._mlp.{at}._linear", dense).relu()
    vectors = torch.cat([dense, pooled], dim=1).view(len(dense), -1, dense.shape[1])
    first, second = torch.triu_indices(vectors.shape[1], vectors.shape[1], offset=1)
    products = (vectors @ vectors.mT)[:, first, second]
    hidden = layer("over_arch.model.0._mlp.0._linear", torch.cat([dense, products], dim=1)).relu()
    return layer("over_arch.model.1", hidden).flatten()
