"""Joins the files of a checkpoint in Hugging Face's layout, with an index or without."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardbag.base.errors import InvalidModel, error_prefix
from shardbag.checkpoints.documents import read_document
from shardbag.checkpoints.formats.tiles import Tile, assemble
from shardbag.checkpoints.tensors import Checkpoint, Tensor, unreadable


@dataclass(frozen=True)
class PartFile:
    """One file of a checkpoint, which may be its only one."""

    path: Path
    tensors: list[Tensor]
    offsets: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Where each tensor starts in the whole, if torch.distributed.checkpoint wrote the file."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    data_bytes: int = 0
    """The size of a safetensors file without its header."""


@dataclass(frozen=True)
class Index:
    """An `.index.json` file, which says in which file each tensor is."""

    path: Path
    weight_map: dict[str, str]
    metadata: Mapping[str, Any]

    @property
    def files(self) -> list[Path]:
        return sorted({self.path.parent / file for file in self.weight_map.values()})


def read_index(path: Path) -> Index:
    with error_prefix(f"{path}:"):
        index = read_document(path)
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not all(map(_is_file_name, files.values())):
        raise InvalidModel(f"{path} is not a checkpoint's index: it has no valid 'weight_map'")
    metadata = index.get("metadata")
    return Index(path, files, metadata if isinstance(metadata, dict) else {})


def _is_file_name(value: Any) -> bool:
    return isinstance(value, str) and not re.search("[\0\ud800-\udfff]", value)


def join_parts(parts: Sequence[PartFile]) -> Checkpoint:
    metadata = {key: value for part in parts for key, value in part.metadata.items()}
    checkpoint = _with_tied(_joined(parts), metadata)
    if any(part.offsets for part in parts):
        # A gap in any tensor shows a missing rank, which may have held other tables whole.
        if broken := next((tensor for tensor in checkpoint.tensors if tensor.problem), None):
            raise InvalidModel(f"{parts[0].path.parent}: {broken.name!r} {broken.problem}")
        checkpoint.notes.append(
            f"read {len(parts)} file{'s' * (len(parts) > 1)} from HuggingFaceStorageWriter, which "
            "records neither the number of ranks nor whole shapes; nothing would show that the "
            "last rank's are missing, so compare the tables and their shapes with the model's"
        )
    return checkpoint


def join_indexed(index: Index, parts: Sequence[PartFile]) -> Checkpoint:
    held = {(tensor.name, part.path) for part in parts for tensor in part.tensors}
    for name, file in index.weight_map.items():
        if (name, index.path.parent / file) not in held:
            raise InvalidModel(f"{index.path} says that {name!r} is in {file}, but it is not there")
    _check_total_size(index, parts)
    found = _joined(parts)
    tensors = {name: found.pop(name) for name in index.weight_map}
    for name, tensor in found.items():
        problem = f"is not listed in {index.path}, so its file may be from another save"
        tensors[name] = unreadable(name, tensor.shape, tensor.dtype, problem)
    metadata = {key: value for part in parts for key, value in part.metadata.items()}
    return _with_tied(tensors, {**index.metadata, **metadata})


def _check_total_size(index: Index, parts: Sequence[PartFile]) -> None:
    """Only torch's own writer is held to it, since others count shared tensors differently."""
    total, held = index.metadata.get("total_size"), sum(part.data_bytes for part in parts)
    if all(part.offsets for part in parts) and isinstance(total, int) and held < total:
        raise InvalidModel(
            f"{index.path} counts {total:,} bytes, but its files hold {held:,}, as when ranks "
            "write over each other's files; save with `save_distributed=True`"
        )


def _joined(parts: Sequence[PartFile]) -> dict[str, Tensor]:
    tiles: dict[str, list[Tile]] = {}
    for part in parts:
        for tensor in part.tensors:
            offsets = part.offsets.get(tensor.name, (0,) * len(tensor.shape))
            tiles.setdefault(tensor.name, []).append(Tile(offsets, tensor))
    return {name: _whole(name, found) for name, found in tiles.items()}


def _whole(name: str, tiles: list[Tile]) -> Tensor:
    """No file records the shape, so it reaches as far as the tiles do."""
    offsets, first = tiles[0]
    if len(tiles) == 1 and not any(offsets):
        return first
    if len({len(numbers) for at, tensor in tiles for numbers in (at, tensor.shape)}) > 1:
        return unreadable(name, first.shape, first.dtype, "was saved in parts that do not fit")
    shape = tuple(
        max(at[axis] + tensor.shape[axis] for at, tensor in tiles) for axis in range(len(offsets))
    )
    return assemble(name, shape, first.dtype, tiles)


def _with_tied(tensors: dict[str, Tensor], metadata: Mapping[str, Any]) -> Checkpoint:
    """Of tensors that share memory, `save_model` keeps one, and maps the others' names to it."""
    tied: dict[str, list[str]] = {}
    for name, kept in sorted(metadata.items()):
        if "." in name and name not in tensors and isinstance(kept, str) and kept in tensors:
            tied.setdefault(kept, []).append(name)
    return Checkpoint(
        [
            replace(t, name=name)
            for t in tensors.values()
            for name in [t.name, *tied.get(t.name, [])]
        ],
        [
            f"{name!r} is saved only as sharing memory with {kept!r}, and is taken to be all of it"
            for kept, names in tied.items()
            for name in names
        ],
    )
