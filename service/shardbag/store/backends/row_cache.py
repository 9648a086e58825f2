"""Keeps the blocks of remote data files that this machine needs, in sparse files.

A cached file is as long as the original, followed by one byte for each block that says whether
it has been fetched, since a hole reads as zeros. Any number of processes may share a cache.
"""

import fcntl
import hashlib
import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from shardbag.store.backends.local import LocalFiles, explained
from shardbag.store.blocks import ChecksumBlock, check_size, for_each
from shardbag.store.manifest import Manifest

_SUFFIX = ".shardbag-rows"
_FETCHED = b"\x01"
_FETCH_TRIES = 3
_OTHER_MODELS_SECONDS = 7 * 24 * 3600


class RowCache:
    """A local folder of blocks from remote storage, which a shard can map as if they were a file.

    A block is checked before every use, and a file that any process has mapped is never removed.
    """

    def __init__(self, folder: str | Path | None) -> None:
        if folder is None:
            base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
            folder = Path(base, "shardbag")
        self._folder = Path(folder)

    def map(
        self,
        manifest: Manifest,
        blocks: Sequence[ChecksumBlock],
        read: Callable[[ChecksumBlock], bytes],
        source: str,
    ) -> mmap.mmap:
        """`read` gives a block of the file `source`. The copy stays for as long as it is mapped."""

        def fetch(block: ChecksumBlock) -> bytes:
            # `read` retries what fails. This retries what arrives damaged.
            for _ in range(_FETCH_TRIES - 1):
                if block.matches(data := read(block)):
                    return data
            block.check(data := read(block), source)
            return data

        model = _digest(manifest.model_id)
        path = self._folder / f"{model}-{_digest(manifest.uid)}{_SUFFIX}"
        flags = _flag_offsets(manifest)
        with explained(f"cannot use the cache directory {self._folder}"), _in_use(path) as file:
            self._remove_unused(model)
            os.ftruncate(file, manifest.data.size + len(flags))
            os.utime(file)

            def fill(block: ChecksumBlock) -> None:
                # Checked even so: the flag may have outlived the bytes, in a power cut.
                if os.pread(file, 1, flags[block.start]) == _FETCHED and block.matches(
                    os.pread(file, block.stop - block.start, block.start)
                ):
                    return
                # If another process is serving this block, it is overwritten with the same bytes.
                _write(file, fetch(block), block.start)
                _write(file, _FETCHED, flags[block.start])

            for_each(blocks, fill)
            return mmap.mmap(file, manifest.data.size, access=mmap.ACCESS_READ)

    def _remove_unused(self, model: str) -> None:
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with suppress(OSError), path.open("r+b") as file:
                idle = time.time() - path.stat().st_mtime
                if path.name.startswith(model) or idle > _OTHER_MODELS_SECONDS:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if os.fstat(file.fileno()).st_nlink:
                        path.unlink()


class CachedVolume(LocalFiles):
    """`Files` on a mounted volume, whose rows are served from a copy on this machine."""

    def __init__(self, path: str | Path, cache_dir: str | Path | None) -> None:
        super().__init__(path)
        self._cache = RowCache(cache_dir)

    def map(self, manifest: Manifest, blocks: Sequence[ChecksumBlock]) -> mmap.mmap:
        name = manifest.data_path
        check_size(manifest, self.size(name), self.describe(name))
        return self._cache.map(manifest, blocks, partial(self.read, name), self.describe(name))


@contextmanager
def _in_use(path: Path) -> Iterator[int]:
    """Opens the file under a shared lock, which a mapping of it keeps after it is closed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_SH)
            if os.fstat(file).st_nlink:  # Else it was removed just before we had the lock.
                yield file
                return
        finally:
            os.close(file)


def _flag_offsets(manifest: Manifest) -> dict[int, int]:
    """From the start of each block to the place of its flag."""
    data = manifest.data
    starts = sorted(
        start
        for extents in data.parts.values()
        for extent in extents.values()
        for start in range(extent.offset, extent.offset + extent.size, data.block_bytes)
    )
    return {start: data.size + index for index, start in enumerate(starts)}


def _write(file: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(file, data[done:], offset + done)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
