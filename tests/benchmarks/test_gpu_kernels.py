"""The GPU benchmark's own logic, on a tiny model on the CPU."""

from importlib.util import find_spec

import pytest
import torch

from benchmarks import gpu_kernels
from benchmarks.gpu_kernels import Model, Result
from shardbag.base.errors import Error
from shardbag.loadgen.shapes import Shape

SHAPE = Shape(rows=(5000, 3), ids_per_bag=(3, 1), dim=8)
CPU = torch.device("cpu")
KERNELS = ["fbgemm", "triton"] if find_spec("fbgemm_gpu") else ["triton"]


def test_every_kernel_that_loads_gets_a_line(capsys):
    gpu_kernels.run(SHAPE, ["fp16", "int4"], [2], CPU, seconds=0, copy_bytes=1024)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[1] for line in lines if line[:1] == ["2"]] == ["embedding_bag", *KERNELS * 2]


def test_bytes_are_counted_as_stored_and_as_written():
    results = gpu_kernels.measure(Model(SHAPE, "fp16", CPU), [3], seconds=0)
    counted = {each.name: (each.bytes_read, each.bytes_written) for each in results}
    assert counted["triton"] == (3 * 4 * 16, 3 * 16 * 4)
    assert counted["embedding_bag"] == (3 * 4 * 16, 3 * 16 * 2)


def test_the_table_compares_with_the_copy_and_the_baseline():
    results = [
        Result("embedding_bag", 256, 500e-6, 90_000_000, 10_000_000),
        Result("triton", 256, 100e-6, 90_000_000, 10_000_000),
        Result("triton", 1, 10e-6, 10_000, 0),
    ]
    lines = [line.split() for line in gpu_kernels.format_table(results, 2e12).splitlines()]
    assert lines[2] == ["256", "triton", "100.0", "900.0", "50%", "5.0x"]
    assert lines[3] == ["1", "triton", "10.0", "1.0", "0%", "-"]


def test_a_wrong_kernel_gets_no_figure():
    model = Model(SHAPE, "fp32", CPU)
    batch = model.batch(4)
    blocks = model.contenders()["embedding_bag"](batch)
    model.check("it", batch, blocks)
    blocks[1][3, 7] += 0.01
    with pytest.raises(Error, match="it gave wrong sums for fp32 rows"):
        model.check("it", batch, blocks)
