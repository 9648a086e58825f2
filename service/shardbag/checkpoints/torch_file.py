"""Reads what `torch.save` wrote, without running any of it."""

import re
import struct
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from shardbag.checkpoints.tensors import RowReader, SourceFile, Tensor
from shardbag.core.errors import InvalidModel

# A zip record's header, which ends with the sizes of two fields that come before its bytes.
_RECORD_HEADER = struct.Struct("<26xHH")
_SHARDED = (
    "one rank's part of a sharded model, which is not supported yet; "
    "gather the tables and save them whole"
)


def read_torch(path: Path, *, zipped: bool) -> list[Tensor]:
    source = SourceFile(path)
    try:
        records = _plain_records(source) if zipped else {}
        # On the meta device torch reads no values, and notes where each storage lies. Its own
        # mmap=True is a writable mapping, which Linux refuses for a file larger than memory.
        found = _load(path, "meta") if records else []
        offsets = {_storage_offset(tensor) for _, tensor in found} - {None}
        # torch works the offsets out from its own way of writing, so repacking makes them wrong.
        streamed = bool(records) and offsets <= records.keys()
        if not streamed:
            if zipped:
                _check_archive(path)
            found = _load(path, "cpu")
    except OSError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InvalidModel(f"{path} {_explain(error)}") from error
    reader = partial(_from_file, source, records) if streamed else _from_memory
    return [
        Tensor(
            name,
            tuple(tensor.shape),
            _dtype(tensor),
            partial(reader, name, tensor),
            _problem(tensor),
        )
        for name, tensor in found
    ]


def _plain_records(source: SourceFile) -> dict[int, zipfile.ZipInfo]:
    """The archive's records that can be read straight from the file, by where their bytes start."""
    records = {}
    with source.path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for record in archive.infolist():
            if record.compress_type != zipfile.ZIP_STORED:
                continue
            file.seek(record.header_offset)
            name_and_extra = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
            start = file.tell() + sum(name_and_extra)
            if record.filename.endswith("/data.pkl") and not _intact(source, start, record):
                raise zipfile.BadZipFile("its list of tensors does not match its checksum")
            if record.filename.endswith("/byteorder") and record.file_size != len("little"):
                return {}
            records[start] = record
    return records


def _intact(source: SourceFile, start: int, record: zipfile.ZipInfo) -> bool:
    """torch never checks these checksums, and writes 0 when it is told to skip them."""
    return not record.CRC or source.crc32(start, record.file_size) == record.CRC


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        has_checksums = any(record.CRC for record in archive.infolist())
        if has_checksums and (damaged := archive.testzip()):
            raise zipfile.BadZipFile(f"its record {damaged!r} does not match its checksum")


def _load(path: Path, device: str) -> list[tuple[str, torch.Tensor]]:
    # Given a path, torch would go by its suffix instead of its content.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        return list(_flatten(torch.load(file, device, weights_only=True), ()))


def _flatten(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(path) or "weight", value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(item, (*path, str(key)))


def _problem(tensor: torch.Tensor) -> str | None:
    if type(tensor).__name__ == "DTensor":
        return f"is {_SHARDED}"
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"is a {type(tensor).__name__}, not a plain tensor"
    if tensor.layout != torch.strided or tensor.is_neg():
        return "is not stored as plain dense values; save `tensor.to_dense().clone()`"
    if tensor.is_meta and _storage_offset(tensor) is None:
        return "holds no values: it was on the meta device when it was saved"
    return None


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _storage_offset(tensor: torch.Tensor) -> int | None:
    if tensor.layout != torch.strided:
        return None
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def _from_file(
    source: SourceFile, records: dict[int, zipfile.ZipInfo], name: str, tensor: torch.Tensor
) -> RowReader:
    start = _storage_offset(tensor)
    assert start is not None, "a tensor with a problem is never opened"
    record = records[start]
    whole = record.file_size == tensor.untyped_storage().nbytes()
    if not whole or not _intact(source, start, record):
        raise InvalidModel(
            f"{source.path} is corrupt: the bytes of {name!r} do not match "
            "the size and checksum that were saved with them"
        )
    offset = start + int(tensor.storage_offset()) * tensor.element_size()
    return source.matrix(offset, _dtype(tensor), tensor.shape[1], tensor.stride())


def _from_memory(_name: str, tensor: torch.Tensor) -> RowReader:
    def read(start: int, stop: int) -> NDArray[Any]:
        rows = tensor.detach()[start:stop]
        return (rows.float() if rows.dtype == torch.bfloat16 else rows).numpy()

    return read


def _explain(error: Exception) -> str:
    """torch's own message is long, and advises turning the safety off."""
    text = str(error)
    if "TorchScript" in text:
        return "is a TorchScript archive, which holds code; save `model.state_dict()` instead"
    if re.search("ShardedTensor|DTensor|torch.distributed", text):
        return f"is {_SHARDED}"
    if "torchrec.tensor_types" in text:
        return (
            "holds quantized tables, which are not supported yet; "
            "import the float checkpoint with --dtype"
        )
    if needed := re.search(r"GLOBAL (\S+)", text):
        return (
            f"holds a pickled Python object ({needed[1]}), and loading that could run code; "
            "save only the tensors, with `torch.save(model.state_dict(), path)`"
        )
    reason = text.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    return f"is truncated, damaged or not from torch.save: {reason or type(error).__name__}"
