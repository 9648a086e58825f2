"""Why versions did not load, and when each is worth another try."""

import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardbag.base.errors import Error
from shardbag.store.activations import VersionId
from shardbag.store.directory import ModelDirectory
from shardbag_shards.kernels.interface import DoesNotFit

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 60.0
# Reading a large damaged version again must not take up much of the shard's time.
_PAUSE_PER_SECOND_SPENT = 10

FileStates = frozenset[tuple[str, int, int]]


def file_states(directory: ModelDirectory, version: int) -> FileStates:
    """Changes when a file in the version's folder does. In object storage it is always empty."""
    with suppress(OSError):
        folder = Path(directory.files.describe(str(version)))
        found = [(path.name, path.stat()) for path in folder.iterdir()]
        return frozenset((name, stat.st_size, stat.st_ctime_ns) for name, stat in found)
    return frozenset()


@dataclass
class LoadFailure:
    """A version's latest failure to load."""

    error: Error
    files: FileStates
    """As they were before the try."""
    pause: float
    retry_at: float
    logged: str = ""
    """The error that was logged last, without its numbers."""

    @property
    def lacks_memory(self) -> bool:
        return isinstance(self.error, DoesNotFit)


class LoadFailures:
    """Spaces out the tries at each version that does not load, and logs each cause once.

    The pause doubles with each failure, up to a minute. It ends early if the cause may have gone:
    the version's files have changed, or memory that it lacked has been freed.
    """

    def __init__(self) -> None:
        self.by_version: dict[VersionId, LoadFailure] = {}

    def add(self, version: VersionId, error: Error, files: FileStates, seconds: float) -> None:
        """Records a try that took `seconds` and failed, and starts the version's pause."""
        last = self.by_version.get(version)
        pause = _FIRST_PAUSE_SECONDS
        if last is not None and last.files == files:
            pause = min(2 * last.pause, _LONGEST_PAUSE_SECONDS)
        retry_at = time.monotonic() + max(pause, _PAUSE_PER_SECOND_SPENT * seconds)
        logged = last.logged if last else ""
        self.by_version[version] = LoadFailure(error, files, pause, retry_at, logged)

    def paused(self) -> set[VersionId]:
        """The versions that must not be tried again yet."""
        now = time.monotonic()
        return {version for version, failure in self.by_version.items() if failure.retry_at > now}

    def keep_only(self, versions: set[VersionId]) -> None:
        self.by_version = {v: failure for v, failure in self.by_version.items() if v in versions}

    def memory_was_freed(self) -> None:
        for failure in self.by_version.values():
            if failure.lacks_memory:
                failure.retry_at = 0.0

    def retry_if_files_changed(self, version: VersionId, files: FileStates) -> None:
        if (failure := self.by_version.get(version)) and failure.files != files:
            failure.retry_at = 0.0

    def log_new(self, model: str) -> None:
        fields = {"fields": {"model": model}}
        for version, failure in self.by_version.items():
            # A file that is being copied in has another size at each try.
            if (kind := re.sub(r"[\d.]+", "", str(failure.error))) != failure.logged:
                failure.logged = kind
                log.error("cannot load version %d: %s", version.number, failure.error, extra=fields)
