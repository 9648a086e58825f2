"""What a model directory needs of its storage, be that a disk or a bucket."""

import mmap
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from shardbag.base.errors import InvalidModel
from shardbag.store.backends.local import LocalFiles
from shardbag.store.backends.row_cache import CachedVolume
from shardbag.store.blocks import ChecksumBlock
from shardbag.store.manifest import Manifest

# For each kind of URL, the extra that installs its library.
_EXTRAS = {"s3": "s3", "gs": "gcs", "az": "azure"}


class Draft(Protocol):
    """A version in the making, which no reader sees until it is committed."""

    in_data_folder: bool

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None: ...

    def commit(self, version: int, manifest: bytes) -> bool:
        """Take this number, unless another writer has. Durable once it returns."""


class Files(Protocol):
    """The storage of one model directory.

    Names are relative to the directory. Every failure is an `InvalidModel`.
    """

    @property
    def name(self) -> str: ...

    def describe(self, name: str = "") -> str: ...

    def entries(self, folder: str = "") -> list[str]:
        """The names in a folder: none, if it does not exist yet."""

    def folders(self) -> list[str]:
        """The names of the subfolders."""

    def stamp(self) -> Hashable:
        """Changes when a version or an activation is added. None if that cannot be told cheaply."""

    def exists(self, name: str = "") -> bool: ...

    def size(self, name: str) -> int: ...

    def age(self, name: str) -> float:
        """The seconds since this file appeared."""

    def is_network_volume(self) -> bool:
        """Whether removing a file takes it away from a shard that has it mapped."""

    def read(self, name: str, block: ChecksumBlock | None = None) -> bytes: ...

    def read_if_changed(self, name: str, tag: Hashable) -> tuple[Hashable, bytes | None] | None:
        """The file's tag, and unless that is `tag` its content. None if there is no such file.

        A tag changes when the file does, as an ETag. A tag of None matches nothing.
        """

    def map(self, manifest: Manifest, blocks: Sequence[ChecksumBlock]) -> mmap.mmap:
        """A data file, read-only. Only these blocks are checked, and only they may be used."""

    def create(self, name: str, content: bytes) -> bool:
        """Write a small file whole and durably, unless it exists."""

    def draft(self, uid: str, floor: int, size: int) -> AbstractContextManager[Draft]:
        """Start a version of `size` bytes. Meanwhile, prunes keep version `floor` and later."""

    def floors(self) -> list[int]:
        """For each writer at work, the oldest version that it may need."""

    def remove_version(self, version: int) -> None: ...

    def finished_data(self) -> list[str]:
        """The files in the data folder whose writers have committed or given up."""

    def remove_data(self, names: Collection[str]) -> None: ...


def open_files(path: str | Path, cache_dir: str | Path | None, cache_volume: bool = False) -> Files:
    if isinstance(path, Path) and path.parts[:1] in [(f"{scheme}:",) for scheme in _EXTRAS]:
        path = f"{path.parts[0]}//" + "/".join(path.parts[1:])  # Path folds the two slashes.
    scheme, is_url, _ = str(path).partition("://")
    if not is_url:
        return CachedVolume(path, cache_dir) if cache_volume else LocalFiles(path)
    if (extra := _EXTRAS.get(scheme)) is None:
        raise InvalidModel(
            f"{path}: a model directory must be a local path or an s3://, gs:// or az:// URL"
        )
    try:
        from shardbag.store.backends.bucket import BucketFiles
    except ImportError as error:
        raise InvalidModel(
            f"{path} needs the {extra} extra (`pip install '.[{extra}]'`): {error}"
        ) from None
    return BucketFiles(str(path), cache_dir)
