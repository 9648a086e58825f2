"""Pinned buffers are lent again only once nothing can read them."""

import mmap

import numpy as np
import pytest

from shardbag import native
from shardbag_shards.kernels.gpu.pinned import COUNTS, PinnedMemory

pytestmark = pytest.mark.skipif(native.IMPLEMENTATION != "compiled", reason="nothing is pinned")


def address(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


@pytest.mark.parametrize("hold", [lambda loan: loan, memoryview, bytes, np.frombuffer])
def test_whatever_refers_to_a_loan_keeps_it(hold):
    pinned = {}
    memory = PinnedMemory(pinned.__setitem__, {64: 1})
    memoryview(loan := memory.allocate(8))[:] = b"12345678"
    assert address(loan) in pinned
    held = hold(loan)
    del loan
    assert address(memory.allocate(16)) not in pinned
    assert bytes(memoryview(held)) == b"12345678"
    del held
    assert address(again := memory.allocate(64)) in pinned
    assert (len(bytes(again)), bytes(again)[:8]) == (64, b"12345678")


def test_the_smallest_free_buffer_is_taken_and_then_ordinary_memory():
    pinned = {}
    memory = PinnedMemory(pinned.__setitem__, {128: 1, 64: 2})
    assert address(memory.allocate(129)) not in pinned
    loans = [memory.allocate(10) for _ in range(4)]
    assert [pinned.get(address(loan)) for loan in loans] == [64, 64, 128, None]


def test_all_is_pinned_at_the_start_within_the_bound_and_no_page_twice():
    pinned = {}
    memory = PinnedMemory(pinned.__setitem__)
    assert sum(pinned.values()) <= 200 * 2**20
    pages = [
        page
        for start, size in pinned.items()
        for page in range(start // mmap.PAGESIZE, (start + size - 1) // mmap.PAGESIZE + 1)
    ]
    assert len(pages) == len(set(pages))
    loans = [memory.allocate(2**20) for _ in range(200)]
    assert len(pinned) == sum(COUNTS.values()) and len(set(map(address, loans))) == 200
