"""Compile what the Triton kernel launches for one GPU architecture, and describe it as JSON.

Run as a script, since it replaces Triton's driver. The launches are the kernel's own, so each is
specialized exactly as on a GPU, and only the last step, running it, is left out.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from shardbag_shards.kernels import triton as ours
from shardbag_shards.kernels.interface import StoredPiece


class AbsentGpu:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_variants(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    compiled = {}

    def compile_only(run, *arguments, warmup, **options):
        kernel = run(*arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    ours.COMPILED.run = partial(compile_only, ours.COMPILED.run)
    ours._interpret = ours._launch
    shapes = itertools.product(["fp32", "fp16", "int8", "int4"], [1, 16, 131])
    pieces = [StoredPiece("t", 0, 1, dim, dtype) for dtype, dim in shapes]
    kernel = ours.TritonKernel(torch.zeros(1024, dtype=torch.uint8), pieces)
    # Triton would make variants for the value 1, for multiples of 16 and for aligned addresses.
    for piece, batch_size, skip, weighted, half in itertools.product(
        range(len(pieces)), [1, 16, 37], [0, 1], [False, True], [False, True]
    ):
        ids = torch.zeros(2, dtype=torch.int32)[skip:]
        offsets = torch.zeros(batch_size + 1 + skip, dtype=torch.int32)[skip:]
        weights = torch.ones(2)[skip:] if weighted else None
        kernel.prepare((piece,))(ids, offsets, weights, half)
    return list(compiled.values())


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        code = subprocess.check_output(dump, text=True)
    before_first_sum = re.split(r"FFMA|FADD", code)[0]
    signature = re.search(r"tt\.func public .*", kernel.asm["ttir"])[0]
    stores = re.findall(r"\bSTG\.E(?:\.U?(\d+))?", code)
    return {
        "row_bits": [*kernel.src.constants.values()][-1],
        "sum_bits": int(kernel.src.signature["sums"].removeprefix("*fp")),
        "magic": kernel.asm["cubin"][:4].hex(),
        "target": re.search(r"\.target (sm_\d+)", kernel.asm["ptx"])[1],
        "loads_in_flight": before_first_sum.count("LDG.E.128"),
        "registers": int(re.search(r"REG:(\d+)", code)[1]),
        "spilled_bytes": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", code))),
        "stores_by_bits": Counter(bits or "32" for bits in stores),
        "aligned_arguments": re.findall(r"%(\w+): \S+ \{tt\.divisibility", signature),
        "hints": re.findall(
            r"tt\.(?:divisibility|contiguity|constancy)|llvm\.intr\.assume",
            kernel.asm["ttir"].replace(signature, ""),
        ),
    }


if __name__ == "__main__":
    print(json.dumps([describe(kernel) for kernel in compile_variants(int(sys.argv[1]))]))
