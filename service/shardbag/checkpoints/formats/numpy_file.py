"""Reads `.npy` and `.npz` files. Nothing is unpickled."""

import io
import math
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.formats.pickles import sizes
from shardbag.checkpoints.tensors import (
    FileWindow,
    MatrixReader,
    Origin,
    SourceFile,
    Tensor,
    source_name,
    unreadable,
)

_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
# NumPy refuses a header of over 10,000 bytes, but only once it has read as many as are claimed.
_MAX_HEADER_BYTES = 2**14


class _Header(NamedTuple):
    shape: tuple[int, ...]
    order: Literal["C", "F"]
    dtype: np.dtype[Any]
    offset: int


def is_numpy(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(30)  # As far as the name in a zip archive's first entry.
        name = file.read(int.from_bytes(start[26:28], "little"))
    return start.startswith(npy.MAGIC_PREFIX) or (start[:2] == b"PK" and name.endswith(b".npy"))


def read_numpy(path: Path) -> list[Tensor]:
    source, origin = SourceFile(path), Origin(source_name(path), path)
    with _explaining_damage(path):
        with source.open() as file:
            if file.read(2) != b"PK":
                file.seek(0)
                return [_tensor(origin.name, _header(file, source.size), origin, lambda: source)]
        # Its list of members is read once, and it holds no file open.
        archive = zipfile.ZipFile(FileWindow(source.open, 0, source.size))
        return [
            _tensor(
                f"{origin.name}.{member.filename.removesuffix('.npy')}",
                _header(archive.open(member), member.file_size),
                origin,
                cache(partial(_extract, path, archive, member)),
            )
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        ]


def _header(whole: IO[bytes], size: int) -> _Header:
    file = io.BytesIO(whole.read(_MAX_HEADER_BYTES))
    if (version := npy.read_magic(file)) not in _HEADER_READERS:
        raise ValueError(f"it has format {version[0]}, which is for records, not for plain arrays")
    shape, is_fortran, dtype = _HEADER_READERS[version](file)
    header = _Header(sizes(shape), "F" if is_fortran else "C", dtype, file.tell())
    needed = header.offset + math.prod(shape) * dtype.itemsize
    # More bytes than that are further arrays, which `np.save` can append to an open file.
    if not dtype.hasobject and needed != size:
        raise ValueError(f"an array of shape {shape} takes {needed:,} bytes, not {size:,}")
    return header


def _tensor(
    name: str, header: _Header, origin: Origin, content: Callable[[], SourceFile]
) -> Tensor:
    if header.dtype.hasobject:
        problem = "holds Python objects, which are never unpickled; save strings with astype(str)"
        return unreadable(name, header.shape, "object", problem, origin)
    dtype = "string" if header.dtype.kind in "US" else header.dtype.name
    return Tensor(name, header.shape, dtype, lambda: _reader(content(), header), origin=origin)


def _reader(source: SourceFile, header: _Header) -> MatrixReader:
    def read(start: int, stop: int) -> NDArray[Any]:
        # Mapped anew for each read, so that rows that were read do not count as our memory.
        with source.open() as file:
            whole = np.memmap(file, header.dtype, "r", header.offset, header.shape, header.order)
            rows = np.array(whole[start:stop], header.dtype.newbyteorder("="), order="C")
        if rows.dtype.kind == "U" and rows.view(np.uint32).max(initial=0) > sys.maxunicode:
            raise InvalidModel(f"{source.path} is damaged: one of its strings is not Unicode")
        try:
            rows = np.char.decode(rows, "utf-8") if rows.dtype.kind == "S" else rows
        except UnicodeDecodeError as error:
            raise InvalidModel(f"{source.path}: {error.object!r:.80} is not UTF-8 text") from None
        return rows.reshape(len(rows), -1)

    return read


def _extract(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> SourceFile:
    """Into a temporary file. That also checks it against its checksum."""
    copy = tempfile.NamedTemporaryFile()  # noqa: SIM115
    # An archive may have more arrays than a process may have open files.
    with _explaining_damage(path), copy.file as file:
        shutil.copyfileobj(archive.open(member), file, 2**20)
        if file.tell() != member.file_size:
            raise EOFError(f"{member.filename!r} is cut short")
    return SourceFile(path, copy)


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidModel:
        raise
    except Exception as error:  # NumPy's header and zipfile's codecs can raise nearly anything.
        if isinstance(error, OSError) and error.errno:
            raise InvalidModel(f"cannot unpack {path} into $TMPDIR: {error.strerror}") from error
        raise InvalidModel(f"{path} is a truncated or damaged NumPy file: {error}") from None
