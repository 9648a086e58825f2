import fbgemm_gpu  # noqa: F401  (registers the operators)
import numpy as np
import pytest
import torch

from shardbag.base.errors import InvalidModel
from shardbag.model.schema import row_bytes
from shardbag.store.packing import pack_rows, unpack_rows

DTYPES = ["fp32", "fp16", "int8", "int4"]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dim", [4, 16, 132])
def test_quantizing_gives_the_bytes_that_fbgemm_gives(bits, dim):
    rng = np.random.default_rng(dim)
    rows = rng.standard_normal((2000, dim)) * 10 ** rng.uniform(-9, 4, (2000, 1))
    rows[:4] = [[0], [0.1], [-65504], [3]]
    rows[4:100] += 100
    rows = rows.astype(np.float32)
    quantize = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf
    theirs = quantize(torch.from_numpy(rows), bits).numpy()
    ours = pack_rows(rows, f"int{bits}")
    np.testing.assert_array_equal(ours[:, : theirs.shape[1]], np.roll(theirs, 4, axis=1))
    assert not ours[:, theirs.shape[1] :].any()


def test_an_int4_row_is_scale_bias_then_codes_low_nibble_first():
    [packed] = pack_rows(np.float32([[-1, 29, 3]]), "int4")
    assert packed[:4].view("<f2").tolist() == [2, -1]
    assert packed[4:].tolist() == [0xF0, 0x02] + [0] * 10


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [1, 3, 17])
def test_any_dim_comes_back_within_half_a_step(dtype, dim):
    rows = np.random.default_rng(dim).uniform(-1, 1, (200, dim)).astype(np.float32)
    packed = pack_rows(rows, dtype)
    assert packed.shape == (200, row_bytes(dtype, dim))
    step = {"fp32": 0, "fp16": 2**-11, "int8": 2 / 255, "int4": 2 / 15}[dtype]
    np.testing.assert_allclose(unpack_rows(packed, dtype, dim), rows, rtol=0, atol=0.51 * step)
    assert unpack_rows(pack_rows(rows[:0], dtype), dtype, dim).shape == (0, dim)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_refused(dtype, value):
    rows = np.ones((3, 4), np.float32)
    rows[2, 1] = value
    with pytest.raises(InvalidModel, match=f"table 't': row 12, column 1 is {value}; only finite"):
        pack_rows(rows, dtype, table="t", first_row=10)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_the_range_of_fp16_binds_every_small_dtype(dtype):
    widest = np.float32([[-65504, 65504]])
    np.testing.assert_allclose(unpack_rows(pack_rows(widest, dtype), dtype, 2), widest, rtol=2e-3)
    with pytest.raises(InvalidModel, match=r"is -100000; .* store this table as fp32"):
        pack_rows(np.float32([[1, -1e5]]), dtype)


def test_a_double_past_fp32_is_refused():
    with pytest.raises(InvalidModel, match="fp32 holds values up to"):
        pack_rows(np.float64([[1e300]]), "fp32")
