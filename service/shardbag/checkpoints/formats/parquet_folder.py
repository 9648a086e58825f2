"""Which files of a folder make one Parquet table. Needs no pyarrow."""

import os
from collections.abc import Iterable
from pathlib import Path

from shardbag.base.errors import InvalidModel

_SUFFIXES = (".parquet", ".parq", ".pq")
# The files of these formats include rows that were replaced or deleted, which only a log shows.
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def is_parquet(path: Path) -> bool:
    """By its name too, so that a damaged part is refused and not passed over."""
    if not path.is_file():
        return path.is_symlink() and not path.exists() and path.suffix.lower() in _SUFFIXES
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() in _SUFFIXES


def parquet_files(folder: Path) -> list[Path]:
    """At any depth, for partitions. As in Spark, names that start with `.` or `_` are not data."""
    files = []
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        folders[:] = [name for name in folders if _is_data(name) or "=" in name]
        files += [Path(parent, name) for name in names if _is_data(name)]
    return sorted(filter(is_parquet, files))


def partition_values(folder: Path, files: Iterable[Path]) -> dict[str, set[str]]:
    """The values of each column that names folders, as in day=1/."""
    values: dict[str, set[str]] = {}
    for file in files:
        for name in file.relative_to(folder).parent.parts:
            column, is_partition, value = name.partition("=")
            if is_partition:
                values.setdefault(column, set()).add(value)
    return values


def check_is_plain_and_whole(folder: Path) -> None:
    for pattern, kind in _TABLE_LOGS.items():
        if any(folder.glob(pattern)):
            raise InvalidModel(
                f"{folder} is a {kind} table, whose files may hold rows that are no longer in it; "
                "write its rows out as plain Parquet"
            )
    if any(path.is_file() for path in folder.glob("_temporary/**/*")):
        raise InvalidModel(
            f"{folder} has files in _temporary, so the job that writes it has not finished"
        )


def _is_data(name: str) -> bool:
    return not name.startswith((".", "_"))


def _raise(error: OSError) -> None:
    raise error
