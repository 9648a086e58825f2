"""The part that times the kernels, as `benchmarks.gpu_kernels` does."""

from typing import get_args

import torch

from benchmarks import gpu_kernels
from benchmarks.gpu_check.goals import KERNEL_BATCHES
from benchmarks.gpu_check.part import Check, Failed
from shardbag.loadgen.shapes import DLRM, Shape
from shardbag.model.schema import Dtype

# Triton's interpreter takes a good part of a second even for this.
_TINY = Shape(rows=(5000, 3), ids_per_bag=(3, 1), dim=8)


def measure(check: Check) -> None:
    if check.is_rehearsal:
        device, shape, batches, seconds, copied = torch.device("cpu"), _TINY, [2], 0.0, 2**20
    else:
        device, shape = torch.device("cuda", 0), DLRM.capped(2_000_000)
        batches, seconds, copied = list(KERNEL_BATCHES), 0.1, 2**30
    torch.manual_seed(0)
    copy_rate, timings = gpu_kernels.copy_rate(device, copied, seconds), []
    check.record(copy_gb_per_second=round(copy_rate / 1e9, 1))
    for dtype in get_args(Dtype):
        results = gpu_kernels.measure(gpu_kernels.Model(shape, dtype, device), batches, seconds)
        print(f"{dtype}\n{gpu_kernels.format_table(results, copy_rate)}")
        timings += [
            {
                "kernel": each.name,
                "dtype": dtype,
                "batch": each.batch_size,
                "microseconds": round(each.seconds * 1e6, 2),
                "rows_gb_per_second": round(each.bytes_read / each.seconds / 1e9, 2),
                "share_of_copy": round(each.bytes_moved / each.seconds / copy_rate, 4),
            }
            for each in results
        ]
        check.record(timings=timings)

    timed = {(row["kernel"], row["dtype"]) for row in timings}
    for name, kernel in check.machine["kernels"].items():
        if not kernel["installed"]:
            check.not_run(f"the {name} kernel, which is not installed")
        elif lacking := [dtype for dtype in get_args(Dtype) if (name, dtype) not in timed]:
            cause = kernel["problem"] or "see the log"
            raise Failed(f"{name} is installed, but does not run on {lacking[0]} rows: {cause}")
