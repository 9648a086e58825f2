"""Failures of the storage itself, which say nothing about the version that was being read."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardbag.base.errors import InvalidModel


class StoreUnavailable(InvalidModel):
    """Object storage gave no answer, or only server errors, for as long as it was tried."""


class DiskFull(InvalidModel):
    """A write found no room on the disk, or in its quota."""


@contextmanager
def skip_unusable() -> Iterator[None]:
    """Passes over a damaged or missing file, but never takes an outage for one."""
    try:
        yield
    except StoreUnavailable:
        raise
    except InvalidModel:
        pass
