"""The checksummed blocks of a data file: which ones hold what, and whether they are intact."""

import os
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple

from shardbag.base.errors import Error, InvalidModel
from shardbag.store.manifest import Manifest

_THREADS = 8
_REST_PER_SECOND = 15

is_gentle = ContextVar("is_gentle", default=False)
"""Makes `for_each` use fewer threads, and rest after each block.

Set while lookups are being served: on busy cores, a low priority alone would still slow them.
"""
abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)
"""Once this event is set, `for_each` raises `Abandoned` in place of its next block."""


class Abandoned(Error):
    """Nobody wants the result any more."""


class ChecksumBlock(NamedTuple):
    """The bytes of a data file that one CRC-32 covers: the least that is fetched or checked."""

    start: int
    stop: int
    crc32: int
    content: str
    """What it holds, for an error."""

    def matches(self, data: bytes | memoryview) -> bool:
        return len(data) == self.stop - self.start and zlib.crc32(data) == self.crc32

    def check(self, data: bytes | memoryview, path: str) -> None:
        if not self.matches(data):
            raise InvalidModel(
                f"{path} is corrupt: {self.content} do not match their checksum; "
                "restore the file, or import again"
            )


def blocks_of(
    manifest: Manifest, part: str, table: str, start: int = 0, stop: int | None = None
) -> list[ChecksumBlock]:
    """The blocks that hold bytes `start` to `stop` of one part of a table; by default, all."""
    extent, step = manifest.data.parts[part][table], manifest.data.block_bytes
    row_bytes, stop = (
        manifest.schema.by_name[table].row_bytes,
        extent.size if stop is None else stop,
    )
    blocks = []
    for low in range(start - start % step, stop, step) if start < stop else ():
        high = min(low + step, extent.size)
        if part == "rows" and manifest.parent is None:
            content = f"rows {low // row_bytes} to {(high - 1) // row_bytes} of table {table!r}"
        else:
            content = f"the {'changed rows' if part == 'rows' else 'ids'} of table {table!r}"
        crc32 = extent.crc32[low // step]
        blocks.append(ChecksumBlock(extent.offset + low, extent.offset + high, crc32, content))
    return blocks


def for_each(blocks: Iterable[ChecksumBlock], work: Callable[[ChecksumBlock], None]) -> None:
    """On several threads, as checksums and downloads release the GIL. Ends at the first error."""

    def step(block: ChecksumBlock) -> None:
        if stop is not None and stop.is_set():
            raise Abandoned("another version is wanted now")
        started = time.thread_time()
        work(block)
        if gentle:
            time.sleep(_REST_PER_SECOND * (time.thread_time() - started))

    gentle, stop = is_gentle.get(), abandoned.get()
    pool = ThreadPoolExecutor(
        min(_THREADS, (os.cpu_count() or 1) // 2 or 1) if gentle else _THREADS
    )
    try:
        list(pool.map(step, blocks))
    finally:
        pool.shutdown(cancel_futures=True)


def check_size(manifest: Manifest, size: int, path: str) -> None:
    if size == manifest.data.size:
        return
    fault = "truncated" if size < manifest.data.size else "too long"
    message = f"{path} is {fault}: it has {size} bytes, and its manifest says {manifest.data.size}"
    for table, extent in manifest.data.extents.items():
        if extent.offset + extent.size > size:
            raise InvalidModel(f"{message}; rows are missing from table {table!r} on")
    raise InvalidModel(message)
