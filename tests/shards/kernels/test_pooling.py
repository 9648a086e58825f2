"""What every kernel must do, on every device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from shardbag.store.packing import pack_rows
from shardbag_shards.kernels.interface import Job, StoredPiece
from tests.shards.kernels.backends import BACKENDS
from tests.shards.kernels.rows import DTYPES, counting, job, store

SHAPES = [(dtype, dim) for dtype in DTYPES for dim in (1, 3, 17, 128)]
COUNTING, EDGES = len(SHAPES), len(SHAPES) + 1
EDGE_VALUES = [1, 2**-11, 2**-20, 65504, 15, 16, -1e6, 3e-8]


@pytest.fixture(scope="module", params=BACKENDS, ids=str)
def backend(request):
    request.param.require()
    return request.param


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    random = np.random.default_rng(1)
    tables = [(dtype, random.normal(size=(5 + dim % 7, dim))) for dtype, dim in SHAPES]
    tables += [("fp32", counting(4, 2)), ("fp32", np.repeat(np.c_[EDGE_VALUES], 11, axis=1))]
    return store(tmp_path_factory.mktemp("rows"), tables)


@pytest.fixture(scope="module")
def pooler(backend, stored):
    return backend.open(stored.buffer, stored.pieces)


@pytest.mark.parametrize("weighted", [False, True])
def test_mixed_dtypes_and_dims_in_any_order_and_repeated(backend, stored, pooler, weighted):
    random = np.random.default_rng(2)
    pieces = [*random.permutation(len(SHAPES)).tolist(), 13, 0, 13]
    request = stored.random_job(random, pieces, batch_size=5, weighted=weighted)
    (sums,) = pooler.pool([request])
    assert sums.shape == (5, 4 * (1 + 3 + 17 + 128) + 3 + 1 + 3)
    assert sums.dtype == np.float32
    assert sums.flags.c_contiguous
    assert_allclose(sums, stored.sums(request), rtol=0, atol=backend.tolerance)


def test_a_batch_that_spans_many_programs(backend, stored, pooler):
    random = np.random.default_rng(3)
    # Rows of 5 and 9 chunks straddle the programs' edges.
    pieces = [SHAPES.index(shape) for shape in [("fp32", 17), ("fp32", 1), ("int8", 128)]]
    batch_size = 3001 if backend.device == "cuda" else 53
    request = stored.random_job(random, pieces, batch_size, weighted=True, longest=9)
    assert_allclose(pooler.pool([request])[0], stored.sums(request), atol=backend.tolerance)


def test_stored_rows_are_gathered_from_any_pieces_of_one_row_size(stored, pooler):
    chosen = [at for at, piece in enumerate(stored.pieces) if piece.row_bytes == 16]
    assert {stored.pieces[at].dtype for at in chosen} == set(DTYPES)

    ids = [(3, 0, 3)] * len(chosen)
    bags, offsets, _ = job(chosen, [1, 0, 1, 1] * len(chosen), np.ravel(ids))
    (rows,) = pooler.pool([Job(bags._replace(stored=True), offsets)])
    starts = np.array([stored.pieces[at].offset + 16 * row for row in ids[0] for at in chosen])
    assert_array_equal(rows, stored.buffer[starts[:, None] + np.arange(16)])


def test_the_same_ids_with_other_lengths(pooler):
    assert pooler.pool([job([COUNTING], [2, 1], [0, 1, 2])])[0].tolist() == [[3, 3], [3, 3]]
    assert pooler.pool([job([COUNTING], [1, 2], [0, 1, 2])])[0].tolist() == [[1, 1], [5, 5]]


def test_jobs_of_every_kind_in_one_call(pooler):
    results = pooler.pool(
        [
            job([0], [0], [], half=True),  # Two bytes, which put the next result off alignment.
            job([COUNTING], [2, 0], [0, 3], weights=[0.5, -2]),
            job([COUNTING, 13], [], []),
            job([13], [0, 0, 0], [], weights=[]),
            job([COUNTING, COUNTING], [1, 3], [2, 1, 1, 1], half=True),
        ]
    )
    assert [sums.tolist() for sums in results] == [
        [[0]],
        [[-7.5, -7.5], [0, 0]],
        [],
        [[0, 0, 0]] * 3,
        [[3, 3, 6, 6]],
    ]
    assert results[2].shape == (0, 5)
    assert [sums.itemsize for sums in results] == [2, 4, 4, 4, 2]


def test_calls_with_nothing_to_sum(pooler):
    assert pooler.pool([]) == []
    assert pooler.pool([job([COUNTING], [], [])])[0].shape == (0, 2)


def test_half_is_the_fp32_sum_rounded_to_nearest_even_or_infinite(pooler):
    bags = {
        (0, 1): 1.0,  # A tie goes to the even neighbour: down here, and up two lines on.
        (0, 1, 2): 1 + 2**-10,
        (0, 1, 1, 1): 1 + 2**-9,
        (0, 1, 1): 1 + 2**-10,  # Summed in fp16, this would be 1.
        (3, 4): 65504,
        (3, 5): np.inf,
        (6,): -np.inf,
        (7,): 2**-24,
    }
    request = job([EDGES], [len(bag) for bag in bags], sum(bags, ()), half=True)
    (sums,) = pooler.pool([request])
    assert sums.dtype == np.float16
    assert_array_equal(sums, np.repeat(np.c_[list(bags.values())], 11, axis=1))


def test_half_narrows_the_sums_of_every_dtype_once(stored, pooler):
    pieces = [SHAPES.index((dtype, 17)) for dtype in DTYPES]
    request = stored.random_job(np.random.default_rng(4), pieces, 8, weighted=True, longest=12)
    full, half = pooler.pool([request, Job(request.bags._replace(half=True), request.offsets)])
    assert_array_equal(half, full.astype(np.float16))


def test_strided_and_unaligned_arrays(pooler):
    bags, offsets, _ = job([COUNTING], [2, 1], [0, 9, 1, 9, 3, 9], [1, 9, 2, 9, 3, 9])
    strided = bags._replace(ids=bags.ids[::2], weights=bags.weights[::2])
    shifted = bags._replace(
        ids=np.frombuffer(b"." + strided.ids.tobytes(), np.int32, offset=1),
        weights=np.frombuffer(b"." + strided.weights.tobytes(), np.float32, offset=1),
    )
    results = pooler.pool([Job(strided, np.repeat(offsets, 2)[::2]), Job(shifted, offsets)])
    assert [sums.tolist() for sums in results] == [[[5, 5], [12, 12]]] * 2


def test_threads_keep_their_own_results(pooler):
    def pool(number):
        return pooler.pool([job([COUNTING], [1], [number % 4], [number])])[0]

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(pool, range(24)))
    assert [sums[0, 0] for sums in results] == [n * (n % 4 + 1) for n in range(24)]


def test_it_says_where_and_how_it_pools(backend, pooler):
    assert pooler.kernel == backend.kernel
    if backend.device == "cuda":
        used, total = pooler.device_memory()
        assert pooler.device == "cuda:0"
        assert 0 < used < total
    else:
        assert (pooler.device, pooler.device_memory()) == ("cpu", None)


def test_a_shard_with_no_pieces(backend):
    assert backend.open(np.zeros(128, np.uint8), []).pool([]) == []


def test_the_last_row_of_a_table_of_more_than_2_to_the_31_elements(backend, tmp_path):
    if backend.device == "gpu_code_on_cpu":
        pytest.skip("it would copy the whole table into memory")
    piece = StoredPiece("large", 16, 2**24 + 2**20, 128, "fp16")
    assert piece.rows * piece.dim > 2**31
    assert piece.nbytes > 2**32
    path = tmp_path / "sparse"
    with path.open("wb") as file:
        file.seek(piece.offset + piece.nbytes - 256)
        file.write(pack_rows(np.arange(128.0)[None], "fp16").tobytes() + bytes(128))
    pooler = backend.open(np.memmap(path, mode="r"), [piece])
    (sums,) = pooler.pool([job([0], [1, 1], [piece.rows - 1, piece.rows - 2])])
    path.unlink()
    assert sums.tolist() == [list(range(128)), [0] * 128]
