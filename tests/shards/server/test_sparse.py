"""A sparse block has the bags with an id, and a single piece's kernel sees no others."""

from types import SimpleNamespace

import numpy as np
import pytest

from shardbag_shards.kernels.open import open_pooler
from shardbag_shards.server import chunks, workers
from shardbag_shards.server.validation import check_bags
from shardbag_shards.versions.locator import RowLocator
from shardbag_shards.versions.overlay import Overlay
from tests.shards.kernels.backends import needs_fbgemm
from tests.shards.kernels.rows import counting, job, store
from tests.support.pooling import pool_as_a_shard


@needs_fbgemm
@pytest.mark.parametrize(("is_cut", "batch_sizes"), [(False, [3]), (True, [1] * 8)])
def test_empty_bags_do_not_reach_the_kernel(tmp_path, monkeypatch, is_cut, batch_sizes):
    if is_cut:  # One chunk a sample. A chunk with no id at all is pooled as it is.
        monkeypatch.setattr(workers, "INLINE_BYTES", 0)
        monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    stored = store(tmp_path, [("fp32", counting(9, 1))])
    pooler = open_pooler(stored.buffer, stored.pieces, device="cpu", kernel="fbgemm")
    pool, seen = pooler.pool, []
    pooler.pool = lambda jobs, _: seen.extend(each.bags.batch_size for each in jobs) or pool(jobs)

    bags = job([0], [0, 1, 0, 0, 2, 1, 0, 0], [4, 0, 8, 2], [1, 2, 1, 3]).bags._replace(sparse=True)
    loaded = SimpleNamespace(pooler=pooler, locator=RowLocator(Overlay(pooler), {}))
    blocks = pool_as_a_shard(loaded, [check_bags(bags, loaded.locator)])
    assert np.frombuffer(b"".join(blocks), np.float32).tolist() == [5, 11, 9]
    assert seen == batch_sizes
