"""Reads `.npy` and `.npz` files. Nothing is unpickled."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.tensors import (
    MatrixReader,
    Origin,
    SourceFile,
    Tensor,
    source_name,
    unreadable,
)

_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_DAMAGE = (ValueError, SyntaxError, TokenError, EOFError, zipfile.BadZipFile, zlib.error)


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
    try:
        with source.open() as file:
            is_archive = file.read(2) == b"PK"
            file.seek(0)
            if not is_archive:
                header = _header(file, path.stat().st_size)
                return [_tensor(origin.name, header, origin, lambda: source)]
            with zipfile.ZipFile(file) as archive:
                members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
                return [
                    _tensor(
                        f"{origin.name}.{member.filename.removesuffix('.npy')}",
                        _header(archive.open(member), member.file_size),
                        origin,
                        cache(partial(_extract, source, member)),
                    )
                    for member in members
                ]
    except (*_DAMAGE, NotImplementedError, RuntimeError) as error:
        raise _damaged(path, error) from None


def _header(file: IO[bytes], size: int) -> _Header:
    if (version := npy.read_magic(file)) not in _HEADER_READERS:
        raise ValueError(f"it has format {version[0]}, which is for records, not for plain arrays")
    shape, is_fortran, dtype = _HEADER_READERS[version](file)
    header = _Header(shape, "F" if is_fortran else "C", dtype, file.tell())
    needed = header.offset + math.prod(shape) * dtype.itemsize
    # More bytes than that are further arrays, which `np.save` can append to an open file.
    if not dtype.hasobject and (needed != size or min(shape, default=0) < 0):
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
        try:
            rows = np.char.decode(rows, "utf-8") if rows.dtype.kind == "S" else rows
        except UnicodeDecodeError as error:
            raise InvalidModel(f"{source.path}: {error.object!r:.80} is not UTF-8 text") from None
        return rows.reshape(len(rows), -1)

    return read


def _extract(source: SourceFile, member: zipfile.ZipInfo) -> SourceFile:
    """Into a temporary file. That also checks it against its checksum."""
    copy = tempfile.NamedTemporaryFile()  # noqa: SIM115
    try:
        with source.open() as file, zipfile.ZipFile(file) as archive:
            shutil.copyfileobj(archive.open(member), copy)
            copy.flush()
    except _DAMAGE as error:
        raise _damaged(source.path, error) from None
    return SourceFile(source.path, copy)


def _damaged(path: Path, error: Exception) -> InvalidModel:
    return InvalidModel(f"{path} is a truncated or damaged NumPy file: {error}")
