"""A model directory on a disk or a mounted volume."""

import errno
import fcntl
import mmap
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shardbag.base.errors import InvalidModel
from shardbag.base.sizes import format_bytes
from shardbag.store.backends.failures import DiskFull
from shardbag.store.backends.mounts import is_network_mount, needing
from shardbag.store.blocks import ChecksumBlock, check_size, for_each
from shardbag.store.manifest import DATA_FOLDER, MANIFEST, Manifest

_DRAFT_PREFIX = ".shardbag-draft-"
# After this long, a draft whose writer we cannot see is taken for that of a killed one.
ABANDONED_SECONDS = 24 * 3600
_CLOCK_TICK_SECONDS = 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class LocalDraft:
    """A hidden folder that becomes a version whole, or not at all."""

    in_data_folder = False

    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        with (self._path / name).open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())

    def commit(self, version: int, manifest: bytes) -> bool:
        self.write(MANIFEST, [manifest])
        _sync(self._path)
        try:
            self._path.rename(self._path.with_name(str(version)))
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        _sync(self._path.parent)
        return True


class LocalFiles:
    """`Files` in a folder. A version appears in one rename, so nobody sees half of one."""

    def __init__(self, path: str | Path) -> None:
        self.root = Path(path)
        self._stamped = str(self.root), str(self.root / "activations")
        self._cannot_write = f"cannot write to the model directory {self.root}"

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.root))

    def describe(self, name: str = "") -> str:
        return str(self.root / name)

    def entries(self, folder: str = "") -> list[str]:
        with explained(f"cannot read the model directory {self.root}"):
            return os.listdir(self.root / folder) if self.exists(folder) else []

    def folders(self) -> list[str]:
        with explained(f"cannot list {self.root}"), os.scandir(self.root) as found:
            return [entry.name for entry in found if os.path.isdir(entry)]

    def stamp(self) -> Hashable:
        times: list[Hashable] = []
        for folder in self._stamped:
            with suppress(OSError):
                status = os.stat(folder)
                # A second change may come within the same tick of the file system's clock.
                is_settled = time.time() - status.st_mtime > _CLOCK_TICK_SECONDS
                times.append((status.st_ino, status.st_mtime_ns) if is_settled else object())
        return tuple(times)

    def exists(self, name: str = "") -> bool:
        with explained(f"cannot read {self.describe(name)}"):
            return (self.root / name).exists()

    def size(self, name: str) -> int:
        with explained(f"cannot read {self.describe(name)}"):
            return (self.root / name).stat().st_size

    def age(self, name: str) -> float:
        with explained(f"cannot read {self.describe(name)}"):
            return time.time() - _changed_at((self.root / name).stat())

    def is_network_volume(self) -> bool:
        return is_network_mount(self.root)

    def read_if_changed(self, name: str, tag: Hashable) -> tuple[Hashable, bytes | None] | None:
        with (
            explained(f"cannot read {self.describe(name)}"),
            suppress(FileNotFoundError, NotADirectoryError),
            # Opened first, since that makes NFS ask its server.
            (self.root / name).open("rb") as file,
        ):
            status = os.fstat(file.fileno())
            # A second change may come within the same tick of the file system's clock.
            if time.time() - _changed_at(status) <= _CLOCK_TICK_SECONDS:
                return None, file.read()
            found = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            return found, None if found == tag else file.read()
        return None

    def read(self, name: str, block: ChecksumBlock | None = None) -> bytes:
        with explained(f"cannot read {self.describe(name)}"), (self.root / name).open("rb") as file:
            if block is None:
                return file.read()
            file.seek(block.start)
            return file.read(block.stop - block.start)

    def map(self, manifest: Manifest, blocks: Sequence[ChecksumBlock]) -> mmap.mmap:
        path = self.describe(manifest.data_path)
        with explained(f"cannot read {path}"), open(path, "rb") as file:
            check_size(manifest, os.fstat(file.fileno()).st_size, path)
            mapped = mmap.mmap(file.fileno(), manifest.data.size, access=mmap.ACCESS_READ)
        view = memoryview(mapped)
        for_each(blocks, lambda block: block.check(view[block.start : block.stop], path))
        return mapped

    def create(self, name: str, content: bytes) -> bool:
        target = self.root / name
        with self._folder("file") as folder:
            LocalDraft(folder).write(target.name, [content])
            target.parent.mkdir(exist_ok=True)
            try:
                with needing("has no hard links", self.root):
                    os.link(folder / target.name, target)
            except FileExistsError:
                return False
            _sync(target.parent)
            _sync(self.root)
            return True

    @contextmanager
    def draft(self, uid: str, floor: int, size: int) -> Iterator[LocalDraft]:
        with self._folder(f"{floor}-{uid}") as folder:
            self._check_room(size)
            self._check_renames(folder)
            yield LocalDraft(folder)

    def floors(self) -> list[int]:
        with explained(self._cannot_write), self._writing():
            found = (re.match(rf"{_DRAFT_PREFIX}([0-9]+)-", name) for name in self.entries())
            return [int(match[1]) for match in found if match]

    def remove_version(self, version: int) -> None:
        folder = self.root / str(version)
        # Another prune may have been quicker.
        with explained(self._cannot_write), suppress(FileNotFoundError):
            try:
                # Moved away first, so that nobody sees half of it. That takes no new folder.
                with needing("cannot rename folders", self.root):
                    folder = folder.rename(self._hidden("removed"))
            except OSError as error:
                if error.errno not in _NO_ROOM:
                    raise
                (folder / MANIFEST).unlink()
            _sync(self.root)
            shutil.rmtree(folder, ignore_errors=True)

    def remove_data(self, names: Collection[str]) -> None:
        with explained(self._cannot_write):
            for name in names:
                (self.root / DATA_FOLDER / name).unlink(missing_ok=True)

    def finished_data(self) -> list[str]:
        # Only the copy of a directory that was written to object storage has any.
        return self.entries(DATA_FOLDER)

    @contextmanager
    def _folder(self, label: str) -> Iterator[Path]:
        """A hidden folder, which is removed at the end, or after a kill by the next writer."""
        with explained(self._cannot_write):
            self.root.mkdir(parents=True, exist_ok=True)
            with self._writing():
                path = self._hidden(label)
                try:
                    path.mkdir()
                    yield path
                finally:
                    shutil.rmtree(path, ignore_errors=True)

    def _hidden(self, label: str) -> Path:
        return self.root / f"{_DRAFT_PREFIX}{label}-{uuid.uuid4().hex[:8]}-{_machine()}"

    def _check_renames(self, draft: Path) -> None:
        """The commit is a rename, and must not be the first sign that there are none."""
        (probe := draft / "probe").mkdir()
        (probe / "file").touch()  # Some mounts rename only empty folders.
        with needing("cannot rename folders", self.root):
            probe = probe.rename(draft / "renamed")
        shutil.rmtree(probe)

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
                    if not _is_abandoned(stale):
                        continue
                    # Renamed first, so that a writer on a machine that does not see this lock
                    # fails, instead of committing a folder that is half removed.
                    doomed = stale.rename(
                        self.root / f"{_DRAFT_PREFIX}stale-{uuid.uuid4().hex}-{_machine()}"
                    )
                    shutil.rmtree(doomed)
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_SH)
            yield
        finally:
            os.close(lock)


def _changed_at(status: os.stat_result) -> float:
    """A copy may keep its original's mtime, and some mounts keep no ctime."""
    return max(status.st_mtime, status.st_ctime)


def _is_abandoned(draft: Path) -> bool:
    """Ask only while no writer holds the lock. Other machines' locks may be unseen: go by age."""
    if draft.name.endswith(_machine()):
        return True
    written = max(path.stat().st_mtime for path in (draft, *draft.iterdir()))
    return time.time() - written > ABANDONED_SECONDS


def _machine() -> str:
    """The same for all containers of one kernel, as locks are."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    name = boot_id.read_bytes() if boot_id.exists() else socket.gethostname().encode()
    return f"{zlib.crc32(name):08x}"


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = DiskFull if error.errno in _NO_ROOM else InvalidModel
        raise kind(f"{action}: {error.strerror or error}") from error
