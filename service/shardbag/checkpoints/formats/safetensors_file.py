"""Reads a safetensors file, and what its metadata says of its tensors. Needs no torch."""

import json
import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.formats.parts import PartFile
from shardbag.checkpoints.formats.pickles import sizes
from shardbag.checkpoints.tensors import SourceFile, Tensor

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "U8": "uint8",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}
# Where torch's HuggingFaceStorageWriter records which tile of each tensor a file holds.
_SHARDING = "DCP_SHARDING_INFO"


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_safetensors(path: Path) -> PartFile:
    source = SourceFile(path)
    try:
        # The library validates the file. It cannot read bf16 without torch, so we read the rows.
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise InvalidModel(f"{path} is a truncated or damaged safetensors file: {error}") from None
    try:
        with source.open() as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), source.size)))
            data_start = file.tell()
        metadata = header.pop("__metadata__", None) or {}
        tensors = [_tensor(source, data_start, name, entry) for name, entry in header.items()]
    except (ValueError, TypeError, RecursionError) as error:  # The library takes other forms too.
        raise InvalidModel(f"{path} is a safetensors file with a damaged header: {error}") from None
    offsets = _offsets(path, metadata[_SHARDING], tensors) if _SHARDING in metadata else {}
    return PartFile(path, tensors, offsets, metadata, path.stat().st_size - data_start)


def _tensor(source: SourceFile, data_start: int, name: str, entry: dict[str, Any]) -> Tensor:
    shape, dtype = sizes(entry["shape"]), _DTYPES.get(entry["dtype"], entry["dtype"])
    offset = data_start + entry["data_offsets"][0]
    dim = math.prod(shape[1:])
    return Tensor(name, shape, dtype, lambda: source.matrix(offset, dtype, dim, (dim, 1)))


def _offsets(path: Path, text: str, tensors: list[Tensor]) -> dict[str, tuple[int, ...]]:
    try:
        listed = json.loads(text)
        return {t.name: sizes(listed[t.name]["saved_offsets"]) for t in tensors if t.name in listed}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InvalidModel(
            f"{path} is damaged: its {_SHARDING} does not say where its tensors belong"
        ) from None
