"""The parts that measure serving: shardbag, and TorchRec's collection behind the `single` front.

Both get the same model, requests and load generators, and each has the machine to itself.
"""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from threading import BrokenBarrierError

import numpy as np

from benchmarks.gpu_check import reference
from benchmarks.gpu_check.fleet import start_fleet
from benchmarks.gpu_check.goals import SERVING_BATCHES
from benchmarks.gpu_check.load_generator import CALLERS, Load, generate
from benchmarks.gpu_check.part import Check, Failed, Skipped
from shardbag.loadgen.shapes import DLRM, Shape
from shardbag.store.write import write_model

# Only in the last do callers pool small tables themselves, as they do by default.
_MODES = ("direct", "routed", "direct-local")
_REQUESTS = 8


class _Workload:
    """The dlrm shape in int8, with uniform ids. The first part that needs it writes it."""

    def __init__(self, check: Check) -> None:
        shape = DLRM.capped(500 if check.is_rehearsal else 200_000)
        self.batches = (8,) if check.is_rehearsal else SERVING_BATCHES
        self.keys = reference.keys_of(shape.schema().tables)
        self.folder = check.scratch / "workload"
        self.model = self.folder / "dlrm"
        if not self.folder.exists():
            self._write(shape, check.scratch / check.name).rename(self.folder)
        check.record(model_bytes=sum(table.nbytes for table in shape.schema().tables))

    def _write(self, shape: Shape, folder: Path) -> Path:
        random, schema = np.random.default_rng(0), shape.schema()
        tables = schema.tables
        rows = {t.name: reference.whole_numbers(random, t, t.num_embeddings) for t in tables}
        write_model(folder / self.model.name, schema, rows)
        for batch in self.batches:
            lengths = np.c_[list(shape.ids_per_bag)].repeat(batch, axis=1)
            requests = [reference.random_request(random, tables, lengths) for _ in range(_REQUESTS)]
            (own := folder / str(batch)).mkdir()
            np.save(own / "values", [request.values for request in requests])
            np.save(own / "lengths", [request.lengths for request in requests])
            np.save(own / "expected", [reference.sums(tables, rows, each) for each in requests])
        return folder


def measure_shardbag(check: Check) -> None:
    workload, shards = _Workload(check), min(max(2, check.machine["cores"] // 4), 8)
    with start_fleet(check, workload.model, "--sharding=table_wise", processes=shards) as fleet:
        _measure(check, workload, fleet.address, _MODES)


def measure_single(check: Check) -> None:
    for module, name in (("torchrec", "TorchRec"), ("psutil", "psutil")):
        if not find_spec(module):
            raise Skipped(f"the peer needs {name}, which is not installed")
    if problem := check.machine["kernels"]["fbgemm"]["problem"]:
        raise Skipped(f"TorchRec needs FBGEMM, but {problem}")
    from benchmarks.harness import ALLOCATOR
    from benchmarks.processes import launch

    workload, device = _Workload(check), "cpu" if check.is_rehearsal else "cuda:0"
    arguments = workload.model, f"--device={device}"
    with launch("benchmarks.peers.single", *arguments, environment=ALLOCATOR) as server:
        try:
            server.wait_until_ready()
            if f"pooling on {device}\n" not in server.log.read_text():
                raise Failed(f"the peer does not say that it pools on {device}")
            check.record(device=device)
            _measure(check, workload, server.address, ["single"])
        finally:
            print(server.log.read_text())


def _measure(check: Check, workload: _Workload, address: str, modes: Sequence[str]) -> None:
    # The other half of the cores is for the servers.
    generators, timings = min(max(1, check.machine["cores"] // 2), 16), []
    check.record(load_generators=generators, callers=generators * CALLERS)
    warmup, seconds = (0.2, 0.3) if check.is_rehearsal else (1.0, 3.0)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(generators, context) as pool:
        for mode, batch in ((mode, batch) for mode in modes for batch in workload.batches):
            requests = workload.folder / str(batch)
            # Local tables arrive in the background, and only under load.
            own_warmup = warmup * (2 if mode == "direct-local" else 1)
            load = Load(mode, address, workload.model, workload.keys, requests, own_warmup, seconds)
            start = manager.Barrier(generators)
            running = [pool.submit(generate, load, start) for _ in range(generators)]
            # The cause first: one generator's failure breaks the barrier for the others.
            running.sort(key=lambda each: isinstance(each.exception(), BrokenBarrierError))
            tallies = [each.result() for each in running]
            answers = sum(tally.answered for tally in tallies)
            rate = batch * answers / max(tally.seconds for tally in tallies)
            row = {"mode": mode, "batch": batch, "samples_per_second": round(rate)}
            for percent in (50, 99):
                worst = max(tally.latency.percentile_ms(percent) for tally in tallies)
                row[f"slowest_generator_p{percent}_ms"] = round(worst, 2)
            timings.append(row | {"answers_compared": answers})
            check.record(timings=timings)
