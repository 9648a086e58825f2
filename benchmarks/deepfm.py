"""One forward pass of torch-rechub's DeepFM, with its tables in process and attached."""

import argparse
import copy
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch_rechub.basic.features import SparseFeature
from torch_rechub.basic.initializers import RandomNormal
from torch_rechub.models.ranking import DeepFM

import shardbag.torch
from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.processes import launch
from benchmarks.rounds import Case, alternate, at_most, figures, paired_ratio
from benchmarks.system import LOCAL_WARMUP, TIMEOUT, InProcess, Lookup, System
from shardbag.loadgen.workload import Arrays

FIELDS, DIM, BATCH_SIZE = 26, 16, 256
GOAL = 0.1
BASELINE = "attached"


class Reference:
    """The model with its own tables, in the place of a benchmark `Model`."""

    def __init__(self, rows: int) -> None:
        torch.manual_seed(0)
        fields = [
            SparseFeature(f"field{n}", rows, DIM, initializer=RandomNormal(0, 0.05))
            for n in range(FIELDS)
        ]
        self.module = DeepFM(fields, fields, {"dims": [256, 128]}).eval()
        random, keys = np.random.default_rng(0), [field.name for field in fields]
        lengths = np.ones(FIELDS * BATCH_SIZE, np.int32)
        self.requests = [
            Arrays(tuple(keys), random.integers(rows, size=len(lengths)), lengths, None)
            for _ in range(16)
        ]

    def expected(self, request: Arrays) -> Any:
        return forward(self.module, request)


def columns(request: Arrays) -> dict[str, torch.Tensor]:
    return dict(zip(request.keys, torch.from_numpy(request.values).split(BATCH_SIZE), strict=True))


@torch.inference_mode()
def forward(model: Callable[..., torch.Tensor], request: Arrays) -> Any:
    return model(columns(request)).numpy()


def lookup_with(model: Callable[..., torch.Tensor]) -> Lookup:
    async def lookup(request: Arrays) -> Any:
        return forward(model, request)

    return lookup


async def deepfm(options: argparse.Namespace) -> dict[str, list[Row]]:
    torch.set_num_threads(1)
    reference = Reference(options.max_rows)
    example = (columns(reference.requests[0]),)
    with tempfile.TemporaryDirectory() as directory:
        shardbag.torch.export(reference.module, directory, report=lambda _: None)
        with launch("shardbag", "serve", directory, "--shards", 2, "--device", "cpu") as server:
            server.wait_until_ready()

            def attached(direct: bool = False, **more: Any) -> Any:
                client = shardbag.Client(server.address, TIMEOUT, direct=direct)
                model = copy.deepcopy(reference.module)
                return shardbag.torch.attach(model, client, report=lambda _: None, **more)

            halves = shardbag.torch.split(attached(), example)
            models = {
                BASELINE: attached(),
                "attached with an example": attached(example=example),
                "attached with an example, direct": attached(direct=True, example=example),
                "split": lambda fields: halves.dense(*halves.lookup(fields)),
            }
            systems = [
                InProcess("in process", lookup_with(reference.module)),
                *(System(n, server, lookup_with(m), LOCAL_WARMUP) for n, m in models.items()),
            ]
            cases = [Case("deepfm", each, reference, reference.requests, 1) for each in systems]
            measured = await alternate(cases, options.rounds, options.seconds)
    by_name = {case.system.name: rounds for case, rounds in zip(cases, measured, strict=True)}
    ratios = {name: paired_ratio(by_name[name], by_name[BASELINE]) for name in list(models)[1:]}
    return {
        f"A forward pass of {BATCH_SIZE} samples with {FIELDS} fields": [
            {"model": name} | figures(rounds) for name, rounds in by_name.items()
        ],
        "CPU over that of the model attached with no example": [
            {"model": name, "%": 100 * ratio} | at_most(100 * ratio, 100 * GOAL)
            for name, ratio in ratios.items()
        ],
    }


if __name__ == "__main__":
    harness.run_parts("deepfm", harness.parser(__doc__), {"deepfm": deepfm})
