"""Every access to a model directory's files, so that another kind of storage replaces only this."""

import errno
import fcntl
import mmap
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardbag.core.errors import InvalidModel
from shardbag.core.sizes import format_bytes

_DRAFT_PREFIX = ".shardbag-draft-"


class Draft:
    """A hidden folder that becomes a version whole, or not at all."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        with (self._path / name).open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())

    def commit(self, folder: str) -> bool:
        """Take this name, unless another writer has. Durable once it returns."""
        _sync(self._path)
        try:
            self._path.rename(self._path.with_name(folder))
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        _sync(self._path.parent)
        return True


class LocalFiles:
    """A folder on a disk or a mounted volume. Names are relative to it."""

    def __init__(self, path: str | Path) -> None:
        if "://" in str(path):
            raise InvalidModel(f"{path}: a model directory must be a local path, not a URL")
        self.root = Path(path)

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.root))

    def describe(self, name: str = "") -> str:
        return str(self.root / name)

    def entries(self) -> list[str]:
        """The names at the top level: none, if the folder does not exist yet."""
        with _explained(f"cannot read the model directory {self.root}"):
            return os.listdir(self.root) if self.root.exists() else []

    def exists(self, name: str = "") -> bool:
        with _explained(f"cannot read {self.describe(name)}"):
            return (self.root / name).exists()

    def read(self, name: str) -> bytes:
        with _explained(f"cannot read {self.describe(name)}"):
            return (self.root / name).read_bytes()

    def map(self, name: str) -> mmap.mmap | bytes:
        """The whole file, read-only. Pages are read when they are first touched."""
        with (
            _explained(f"cannot read {self.describe(name)}"),
            (self.root / name).open("rb") as file,
        ):
            if os.fstat(file.fileno()).st_size == 0:
                return b""  # which mmap refuses
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    @contextmanager
    def draft(self, size: int) -> Iterator[Draft]:
        """Room for `size` bytes. Whatever was not committed is removed at the end."""
        with _explained(f"cannot write to the model directory {self.root}"):
            self.root.mkdir(parents=True, exist_ok=True)
            with self._writing():
                self._check_room(size)
                path = self.root / f"{_DRAFT_PREFIX}{uuid.uuid4().hex}"
                try:
                    path.mkdir()
                    yield Draft(path)
                finally:
                    shutil.rmtree(path, ignore_errors=True)

    def _check_room(self, size: int) -> None:
        disk = shutil.disk_usage(self.root)
        # Some mounted file systems report no size at all.
        if disk.total and size > disk.free:
            raise InvalidModel(
                f"the new version needs {format_bytes(size)}, but the disk of {self.root} "
                f"has only {format_bytes(disk.free)} free"
            )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Writers share a lock. One that finds itself alone removes the drafts of killed ones."""
        lock = os.open(self.root, os.O_RDONLY)
        try:
            # Fails while another writer is at work, and where the file system has no such locks.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for stale in self.root.glob(f"{_DRAFT_PREFIX}*"):
                    # Renamed first, so that a writer on a machine that does not see this lock
                    # fails, instead of committing a folder that is half removed.
                    doomed = stale.rename(self.root / f"{_DRAFT_PREFIX}{uuid.uuid4().hex}")
                    shutil.rmtree(doomed)
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_SH)
            yield
        finally:
            os.close(lock)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidModel(f"{action}: {error.strerror or error}") from error
