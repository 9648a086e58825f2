"""Opens what `torch.save` wrote: its pickle as stand-ins, and where each storage's bytes lie."""

import io
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.formats.pickles import NeedsTrust, kind, sizes, text, unpickle
from shardbag.checkpoints.tensors import FileWindow, SourceFile

_ZIP = b"PK\x03\x04"
_LEGACY = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
# A zip record's header, which ends with the sizes of two fields that come before its bytes.
_RECORD_HEADER = struct.Struct("<26xHH")
# Each storage class's dtype and bytes per value. Newer dtypes are saved in untyped bytes.
_STORAGES = {
    "DoubleStorage": ("float64", 8),
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
    "ComplexFloatStorage": ("complex64", 8),
    "ComplexDoubleStorage": ("complex128", 16),
    "QInt32Storage": ("qint32", 4),
}


@dataclass(frozen=True)
class ByteRange:
    """A range of a file's bytes. torch never checks `crc32`, and writes 0 if told to skip it."""

    source: SourceFile
    start: int
    size: int
    crc32: int = 0

    def is_intact(self) -> bool:
        return not self.crc32 or self.source.crc32(self.start, self.size) == self.crc32


@dataclass
class Storage:
    """The values that tensors are views of, and where in the file they lie."""

    dtype: str
    itemsize: int
    count: int
    record: ByteRange | None = None


def is_from_torch(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
    return start.startswith(_ZIP) or _LEGACY in start


@contextmanager
def explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (InvalidModel, NeedsTrust):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        reason = str(error).partition("\n")[0][:200] or type(error).__name__
        raise InvalidModel(f"{path} is truncated, damaged or not from torch: {reason}") from error


def load(source: SourceFile, start: int = 0, size: int | None = None) -> Any:
    """The object that is saved in a file, or in part of one. Its storages are `Storage`s."""
    with source.open() as file:
        size = source.size if size is None else size
        if start + size > source.size:
            raise EOFError(f"it ends before byte {start + size:,}")
        window = FileWindow(lambda: nullcontext(file), start, size)
        if window.read(len(_ZIP)) != _ZIP:
            file.seek(start)
            return _load_legacy(source, file, start + size)
        try:
            archive = zipfile.ZipFile(window)
        except OSError as error:  # a seek to a damaged offset
            raise zipfile.BadZipFile(error) from None
        _check_kind(source.path, archive)
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            return load(_decompressed(source.path, archive))
        records = {}
        for entry in archive.infolist():
            window.seek(entry.header_offset)
            name_and_extra = _RECORD_HEADER.unpack(window.read(_RECORD_HEADER.size))
            first = start + window.tell() + sum(name_and_extra)
            if first + entry.file_size > start + size:
                raise zipfile.BadZipFile(f"its record {entry.filename!r} is cut short")
            record = ByteRange(source, first, entry.file_size, entry.CRC)
            records[entry.filename.partition("/")[2]] = record
        return _load_records(source.path, file, records)


def _check_kind(path: Path, archive: zipfile.ZipFile) -> None:
    """torch writes other things than state dicts as zip archives too."""
    names = {name.split("/", 1)[-1] for name in archive.namelist()}
    if "constants.pkl" in names:
        raise InvalidModel(
            f"{path} is a TorchScript archive, which holds code; save `model.state_dict()` instead"
        )
    if names & {"archive_format", "serialized_exported_program.json"}:
        raise InvalidModel(
            f"{path} is a .pt2 archive from torch.export, which holds a program; save its weights "
            "with `torch.save(torch.export.load(path).state_dict, new_path)`"
        )
    if "data.pkl" not in names:
        raise InvalidModel(
            f"{path} is a zip archive that torch.save did not write, or a damaged one; "
            "unpack it if a checkpoint is inside, or else save `model.state_dict()`"
        )


def _load_records(path: Path, file: BinaryIO, records: dict[str, ByteRange]) -> Any:
    def content(name: str) -> bytes:
        file.seek(records[name].start)
        return file.read(records[name].size)

    def storage(key: Any) -> Storage:
        return _storage(key, records[f"data/{text(key[2])}"])

    if "byteorder" in records:
        _check_byte_order(path, content("byteorder") == b"little")
    if not records["data.pkl"].is_intact():
        raise zipfile.BadZipFile("its list of tensors does not match its checksum")
    return unpickle(io.BytesIO(content("data.pkl")), storage)


def _load_legacy(source: SourceFile, file: BinaryIO, end: int) -> Any:
    """Five pickles, then each storage after a count of its values."""
    storages: dict[str, Storage] = {}

    def storage(key: Any) -> Any:
        if key[0] == "module":  # the class of a pickled module, with its source code
            return key[1]
        if key[5] is not None:
            raise ValueError("it has views of storages, which only torch before 0.4 wrote")
        return storages.setdefault(text(key[2]), _storage(key))

    _magic, _version, system = (unpickle(file) for _ in range(3))
    _check_byte_order(source.path, system["little_endian"])
    saved = unpickle(file, storage)
    for key in unpickle(file):
        found = storages[text(key)]
        count = int.from_bytes(file.read(8), "little")
        found.record = ByteRange(source, file.tell(), found.count * found.itemsize)
        if count != found.count or file.seek(found.record.size, io.SEEK_CUR) > end:
            raise EOFError("a tensor's values are missing")
    return saved


def _storage(key: Any, record: ByteRange | None = None) -> Storage:
    dtype, itemsize = _STORAGES.get(kind(key[1]), (kind(key[1]), 1))
    [count] = sizes([key[4]])
    return Storage(dtype, itemsize, count, record)


def _check_byte_order(path: Path, is_little_endian: bool) -> None:
    if not is_little_endian:
        raise InvalidModel(
            f"{path} is from a big-endian machine; load it and save it again on this one"
        )


def _decompressed(path: Path, archive: zipfile.ZipFile) -> SourceFile:
    """Rows cannot be read from the middle of a record that another tool has compressed."""
    copy = tempfile.NamedTemporaryFile(prefix="shardbag-")  # noqa: SIM115
    try:
        with zipfile.ZipFile(copy, "w") as plain:
            for name in dict.fromkeys(archive.namelist()):
                with archive.open(name) as old, plain.open(name, "w", force_zip64=True) as new:
                    shutil.copyfileobj(old, new)
        copy.flush()
    except OSError as error:
        raise InvalidModel(f"cannot decompress {path} into {copy.name}: {error}") from error
    return SourceFile(path, copy)
