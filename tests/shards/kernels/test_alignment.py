"""Sums of every alignment. A vector that is stored off its alignment faults only on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from shardbag_shards.kernels.interface import Job
from tests.shards.kernels.backends import BACKENDS
from tests.shards.kernels.rows import DTYPES, store

DIMS = (40, 8, 4, 2, 3)
# In turn, these let a kernel store up to 8, 4, 2 and 1 sums at once.
GROUPS = ([0, 1], [0, 2, 1, 2], [3, 0, 3, 1], [4, 0, 3])
# The interpreter's stores have a test of their own.
QUICK = [each for each in BACKENDS if each.device == "cuda" or each.kernel == "fbgemm"]


@pytest.mark.parametrize("backend", QUICK, ids=str)
def test_sums_of_every_alignment_in_every_dtype(tmp_path, backend):
    backend.require()
    random = np.random.default_rng(0)
    tables = [(dtype, random.normal(size=(9, dim))) for dtype in DTYPES for dim in DIMS]
    stored = store(tmp_path, tables)
    pooler = backend.open(stored.buffer, stored.pieces)
    for first in range(0, len(tables), len(DIMS)):
        for group in GROUPS:
            work = stored.random_job(random, [first + at for at in group], 131, weighted=False)
            full, half = pooler.pool([work, Job(work.bags._replace(half=True), work.offsets)])
            assert_allclose(full, stored.sums(work), rtol=0, atol=backend.tolerance)
            assert_array_equal(half, full.astype(np.float16))
