"""Which stores the Triton kernel chooses. The interpreter would forgive a misaligned one."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from triton.runtime.interpreter import InterpreterBuilder

from shardbag.base.errors import InvalidRequest
from shardbag_shards.kernels.interface import StoredPiece
from shardbag_shards.kernels.triton import TritonKernel
from tests.shards.kernels.rows import DTYPES, job, store


@pytest.fixture
def stores(monkeypatch):
    """For each store that runs: the addresses that it writes, with a row for each vector."""
    written = []
    real_store = InterpreterBuilder.create_masked_store

    def record(builder, pointers, values, mask, *options):
        whole = mask.data.all(axis=1)
        assert_array_equal(whole, mask.data.any(axis=1), "a vector is partly masked")
        written.append(pointers.data[whole])
        return real_store(builder, pointers, values, mask, *options)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", record)
    return written


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("dims", "allowed"),
    [
        ([40, 4, 8, 4], [8, 4, 4, 4]),
        ([3, 8, 3, 2], [1, 1, 1, 2]),
        ([36, 2], [2, 2]),
        ([8, 1], [1, 1]),
    ],
)
def test_each_sum_is_stored_once_in_the_widest_aligned_vector(
    tmp_path, stores, dims, allowed, dtype, half
):
    random = np.random.default_rng(0)
    stored = store(tmp_path, [(dtype, random.normal(size=(3, dim))) for dim in dims])
    request = job(range(len(dims)), [1, 1, 1] * len(dims), [2, 0, 1] * len(dims))
    pool = TritonKernel(torch.tensor(stored.buffer), stored.pieces).prepare(request.bags.pieces)

    sums = pool(torch.tensor(request.bags.ids), torch.tensor(request.offsets), None, half)

    assert_array_equal(sums.numpy(), stored.sums(request).astype(sums.numpy().dtype))
    widest = 8 if half and dtype in ("fp16", "int4") else 4
    assert [vectors.shape[1] for vectors in stores] == [min(size, widest) for size in allowed]
    for vectors in stores:
        assert not (vectors[:, 0] % (vectors.shape[1] * sums.itemsize)).any()
    addresses = np.sort(np.concatenate(stores, axis=None))
    assert_array_equal(addresses, sums.data_ptr() + sums.itemsize * np.arange(sums.numel()))


def test_more_columns_than_an_int32_counts_are_refused():
    kernel = TritonKernel(
        torch.zeros(0, dtype=torch.uint8), [StoredPiece("t", 0, 0, 2**30, "int4")]
    )
    with pytest.raises(InvalidRequest, match="2147483648 columns are too many"):
        kernel.prepare((0, 0))
