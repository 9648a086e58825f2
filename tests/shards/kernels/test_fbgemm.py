"""The facts about FBGEMM that the kernel is built around, and its limits on a GPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from shardbag.base.errors import InvalidModel
from shardbag_shards.kernels.host import view_rows
from shardbag_shards.kernels.open import open_pooler
from tests.shards.kernels.rows import DTYPES, counting, job, store

pytest.importorskip("fbgemm_gpu")

from shardbag_shards.kernels import fbgemm


def test_the_type_and_placement_codes_are_fbgemms():
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode

    assert {dtype: SparseType(dtype).as_int() for dtype in DTYPES} == fbgemm._TYPES
    assert (EmbeddingLocation.DEVICE, EmbeddingLocation.HOST) == (fbgemm._ON_GPU, fbgemm._ON_HOST)
    assert PoolingMode.SUM == fbgemm._SUM


def test_the_operator_does_not_check_ids_so_a_shard_must(tmp_path):
    stored = store(tmp_path, [("fp32", counting(2, 1)), ("fp32", [[77]])])
    pool = fbgemm.FbgemmKernel(view_rows(stored.buffer), stored.pieces).prepare((0,))
    ids, offsets = torch.tensor([4, -1]).int(), torch.tensor([0, 1, 2]).int()
    assert pool(ids, offsets, None, False).tolist() == [[77], [0]]


def test_the_operator_ignores_strides_so_a_pooler_must_not(tmp_path):
    stored = store(tmp_path, [("fp32", counting(4, 1))])
    pool = fbgemm.FbgemmKernel(view_rows(stored.buffer), stored.pieces).prepare((0,))
    ids, offsets = torch.tensor([0, 1, 2, 3]).int()[::2], torch.tensor([0, 1, 2]).int()
    assert pool(ids, offsets, None, False).tolist() == [[1], [2]]


def test_128_spare_bytes_cover_what_is_read_past_the_last_row():
    # In another process, since the failure is a crash. The page after the buffer is unreadable.
    script = """
import ctypes, mmap, numpy as np
from shardbag.model.schema import row_bytes
from shardbag_shards.kernels.interface import StoredPiece
from shardbag_shards.kernels.open import open_pooler

page = mmap.PAGESIZE
memory = np.frombuffer(mmap.mmap(-1, 2 * page), np.uint8)
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), page, 0) == 0
for dtype in ("fp32", "fp16", "int8", "int4"):
    for dim in range(1, 66):
        piece = StoredPiece("t", page - 128 - row_bytes(dtype, dim), 1, dim, dtype)
        open_pooler(memory[:page], [piece], device="cpu", kernel="fbgemm")
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}{script}"], check=True)


@pytest.mark.parametrize(
    ("dtype", "limit"), [("fp32", 2048), ("fp16", 4096), ("int8", 4092), ("int4", 4088)]
)
def test_only_a_gpu_limits_the_dim(tmp_path, dtype, limit):
    stored = store(tmp_path, [(dtype, counting(2, limit)), (dtype, counting(2, limit + 1))])
    rows = view_rows(stored.buffer)
    fbgemm.check_cuda_limits(rows, stored.pieces[:1])
    with pytest.raises(InvalidModel, match=rf"'t1' has dim {limit + 1}.* up to dim {limit}"):
        fbgemm.check_cuda_limits(rows, stored.pieces)

    pooler = open_pooler(stored.buffer, stored.pieces, device="cpu", kernel="fbgemm")
    assert pooler.pool([job([1], [2], [0, 1])])[0].tolist() == [[3] * (limit + 1)]


@pytest.mark.parametrize(("dtype", "top_code"), [("int8", 255), ("int4", 15)])
def test_a_gpu_refuses_any_row_whose_scale_overflows_its_fp16(tmp_path, dtype, top_code):
    tables = np.zeros((2, 50, 2))
    tables[:, 31, 1] = 127.9 * top_code, 128 * top_code
    stored = store(tmp_path, [(dtype, table) for table in tables])
    rows = view_rows(stored.buffer)
    fbgemm.check_cuda_limits(rows, stored.pieces[:1])
    with pytest.raises(InvalidModel, match=f"'t1' has {dtype} values too large"):
        fbgemm.check_cuda_limits(rows, stored.pieces)
