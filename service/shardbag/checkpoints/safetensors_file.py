"""Reads safetensors files, alone or as a set with an index. Needs no torch."""

import json
import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from shardbag.checkpoints.documents import read_document
from shardbag.checkpoints.tensors import SourceFile, Tensor
from shardbag.core.errors import InvalidModel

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


def read_safetensors(path: Path) -> list[Tensor]:
    source = SourceFile(path)
    try:
        # The library validates the file. It cannot read bf16 without torch, so we read the rows.
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise InvalidModel(f"{path} is a truncated or damaged safetensors file: {error}") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return [_tensor(source, data_start, name, entry) for name, entry in header.items()]


def read_safetensors_index(path: Path) -> list[Tensor]:
    try:
        index = read_document(path)
    except InvalidModel as error:
        raise InvalidModel(f"{path}: {error}") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise InvalidModel(f"{path} is not a safetensors index: it has no valid 'weight_map'")
    held = {
        (tensor.name, file): tensor
        for file in set(files.values())
        for tensor in read_safetensors(path.parent / file)
    }
    for name, file in files.items():
        if (name, file) not in held:
            raise InvalidModel(f"{path} says that {name!r} is in {file}, but it is not there")
    return [held[place] for place in files.items()]


def _tensor(source: SourceFile, data_start: int, name: str, entry: dict[str, Any]) -> Tensor:
    shape, dtype = tuple(entry["shape"]), _DTYPES.get(entry["dtype"], entry["dtype"])
    offset = data_start + entry["data_offsets"][0]
    dim = math.prod(shape[1:])
    return Tensor(name, shape, dtype, lambda: source.matrix(offset, dtype, dim, (dim, 1)))
