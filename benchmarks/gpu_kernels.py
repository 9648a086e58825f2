"""Time each kernel on the dlrm shape, beside per-table `embedding_bag` and a plain copy.

    PYTHONPATH=service:shards python -m benchmarks.gpu_kernels

Ids and sums stay on the device, so this measures kernels and their launches, not a shard.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from shardbag.base.errors import Error
from shardbag.base.sizes import format_bytes
from shardbag.loadgen.shapes import DLRM, Shape
from shardbag.model.schema import Dtype, row_bytes
from shardbag.store.packing import pack_rows, unpack_rows
from shardbag_shards.kernels.choose import choose_gpu, load_kernel
from shardbag_shards.kernels.gpu.upload import lay_out
from shardbag_shards.kernels.interface import StoredPiece
from shardbag_shards.kernels.kernel import PoolBags

BASELINE = "embedding_bag"
FLOATS = {"fp32": torch.float32, "fp16": torch.float16}
# Tables repeat this many random rows, which is quicker than making millions.
DISTINCT_ROWS = 4093
# Batches take turns to read about this much, so that only the smallest find their rows cached.
ROTATION_BYTES = 2**30
MOST_BATCHES = 256


@dataclass(frozen=True)
class Batch:
    """The same bags for a kernel, and as each table's own ids and offsets for the baseline."""

    ids: Tensor
    offsets: Tensor
    per_table: list[tuple[Tensor, Tensor]]


# The sums, as blocks of columns. The baseline is not charged for joining them.
Contender = Callable[[Batch], list[Tensor]]


class Model:
    def __init__(self, shape: Shape, dtype: Dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.pieces, size = lay_out(
            [StoredPiece(f"t{at}", 0, rows, shape.dim, dtype) for at, rows in enumerate(shape.rows)]
        )
        self.rows = torch.zeros(size, dtype=torch.uint8, device=device)
        self.tables = [
            self.rows[piece.offset :][: piece.nbytes].view(piece.rows, -1) for piece in self.pieces
        ]
        self.values: list[Tensor] = []
        """The rows that each table repeats, in fp32."""
        random = np.random.default_rng(0)
        for table in self.tables:
            values = random.uniform(-1, 1, (min(len(table), DISTINCT_ROWS), shape.dim))
            packed = pack_rows(values, dtype)
            self.values.append(torch.tensor(unpack_rows(packed, dtype, shape.dim), device=device))
            block = torch.from_numpy(packed).to(device)
            for part in torch.split(table, len(block)):
                part.copy_(block[: len(part)])

    def bytes_read(self, batch_size: int) -> int:
        return batch_size * sum(self.shape.ids_per_bag) * row_bytes(self.dtype, self.shape.dim)

    def batch(self, size: int) -> Batch:
        per_table = [
            (
                torch.randint(rows, (size * length,), dtype=torch.int32, device=self.device),
                torch.arange(0, size * length, length, dtype=torch.int32, device=self.device),
            )
            for rows, length in zip(self.shape.rows, self.shape.ids_per_bag, strict=True)
        ]
        offsets = np.cumsum(np.r_[0, np.repeat(self.shape.ids_per_bag, size)], dtype=np.int32)
        ids = torch.cat([ids for ids, _ in per_table])
        return Batch(ids, torch.from_numpy(offsets).to(self.device), per_table)

    def contenders(self) -> dict[str, Contender]:
        """The baseline, which has no integer rows, and every kernel that loads."""
        found: dict[str, Contender] = {}
        if self.dtype in FLOATS:
            tables = [table.view(FLOATS[self.dtype])[:, : self.shape.dim] for table in self.tables]
            found[BASELINE] = lambda batch: [
                embedding_bag(ids, table, offsets, mode="sum")
                for table, (ids, offsets) in zip(tables, batch.per_table, strict=True)
            ]
        for name in ("fbgemm", "triton"):
            try:
                kernel = load_kernel(name, self.rows, self.pieces)
                contender = partial(_call, kernel.prepare(tuple(range(len(self.pieces)))))
                contender(self.batch(1))
            except Exception as error:
                print(f"{name} does not load: {type(error).__name__}: {error}")
            else:
                found[name] = contender
        return found

    def check(self, name: str, batch: Batch, blocks: list[Tensor]) -> None:
        """Compare every sum with the rows as NumPy unpacks them. A wrong kernel gets no figure."""
        by_table = torch.cat(blocks, dim=1).float().split(self.shape.dim, dim=1)
        for sums, rows, (ids, offsets) in zip(by_table, self.values, batch.per_table, strict=True):
            bags = ids.view(len(offsets), -1)
            expected = sum(rows[column % len(rows)] for column in bags.T)
            # Loose enough for fp16, in which the baseline answers and FBGEMM dequantizes.
            if not torch.allclose(sums, expected, rtol=0, atol=1e-3 * bags.shape[1]):
                raise Error(f"{name} gave wrong sums for {self.dtype} rows")


def _call(pool: PoolBags, batch: Batch) -> list[Tensor]:
    return [pool(batch.ids, batch.offsets, None, False)]


def seconds_per_call(
    calls: Sequence[Callable[[], object]], device: torch.device, seconds: float
) -> float:
    """The median of three rounds of about `seconds` each, in which `calls` take turns."""
    turns = cycle(calls)

    def timed(count: int) -> float:
        _wait_for(device)
        start = time.perf_counter()
        for call in islice(turns, count):
            call()
        _wait_for(device)
        return (time.perf_counter() - start) / count

    timed(1)
    count = max(1, int(seconds / timed(1)))
    return statistics.median(timed(count) for _ in range(3))


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def copy_rate(device: torch.device, size: int, seconds: float) -> float:
    """Bytes read plus bytes written, a second."""
    source, target = torch.ones((2, size), dtype=torch.uint8, device=device)
    return 2 * size / seconds_per_call([partial(target.copy_, source)], device, seconds)


@dataclass(frozen=True)
class Result:
    name: str
    batch_size: int
    seconds: float
    bytes_read: int
    bytes_written: int

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written


def measure(model: Model, batch_sizes: Sequence[int], seconds: float) -> list[Result]:
    contenders = model.contenders()
    if not contenders.keys() - {BASELINE}:
        raise Error(f"no kernel loads on {model.device}")
    results = []
    for size in batch_sizes:
        read = model.bytes_read(size)
        batches = [model.batch(size) for _ in range(min(ROTATION_BYTES // read + 2, MOST_BATCHES))]
        for name, contender in contenders.items():
            blocks = contender(batches[0])
            model.check(name, batches[0], blocks)
            calls = [partial(contender, batch) for batch in batches]
            taken = seconds_per_call(calls, model.device, seconds)
            results.append(Result(name, size, taken, read, sum(part.nbytes for part in blocks)))
    return results


def format_table(results: Sequence[Result], copy_bytes_a_second: float) -> str:
    baseline = {each.batch_size: each.seconds for each in results if each.name == BASELINE}
    lines = [("batch", "kernel", "time, us", "rows, GB/s", "of the copy", "speed-up")]
    for each in results:
        slower = baseline.get(each.batch_size)
        lines.append(
            (
                str(each.batch_size),
                each.name,
                f"{each.seconds * 1e6:.1f}",
                f"{each.bytes_read / each.seconds / 1e9:.1f}",
                f"{each.bytes_moved / each.seconds / copy_bytes_a_second:.0%}",
                "-" if slower is None else f"{slower / each.seconds:.1f}x",
            )
        )
    return "\n".join("".join(cell.rjust(15) for cell in line) for line in lines)


def run(
    shape: Shape,
    dtypes: Sequence[Dtype],
    batch_sizes: Sequence[int],
    device: torch.device,
    seconds: float,
    copy_bytes: int = 2**30,
) -> None:
    torch.manual_seed(0)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    rate = copy_rate(device, copy_bytes, seconds)
    print(f"{name}, torch {torch.__version__}: a copy reads and writes {rate / 1e9:.0f} GB/s")
    for dtype in dtypes:
        model = Model(shape, dtype, device)
        print(f"\n{dtype}: {len(model.tables)} tables, {format_bytes(model.rows.nbytes)}")
        print(format_table(measure(model, batch_sizes, seconds), rate), flush=True)
        del model  # Two models may not fit.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dtype", nargs="+", choices=get_args(Dtype), default=get_args(Dtype))
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 256, 16_384])
    parser.add_argument("--max-rows", type=int, default=2_000_000, help="rows of the largest table")
    parser.add_argument("--seconds", type=float, default=0.2, help="length of a timed round")
    options = parser.parse_args()
    if min(options.max_rows, *options.batch) < 1:
        parser.error("--batch and --max-rows must be at least 1")
    try:
        device = choose_gpu("cuda", 0)
        run(DLRM.capped(options.max_rows), options.dtype, options.batch, device, options.seconds)
    except Error as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError:
        sys.exit("error: the GPU has too little free memory; lower --max-rows")


if __name__ == "__main__":
    main()
