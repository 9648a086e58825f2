"""Reads a folder from `torch.distributed.checkpoint`, saved by any number of ranks."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.formats.pickles import NeedsTrust, attributes, kind, sizes, text, unpickle
from shardbag.checkpoints.formats.safetensors_file import is_safetensors
from shardbag.checkpoints.formats.tiles import PART_IS_MISSING, Tile, assemble
from shardbag.checkpoints.formats.torch_archive import explaining_damage, load
from shardbag.checkpoints.formats.torch_tensors import NOT_A_TENSOR, tensor_from
from shardbag.checkpoints.tensors import Checkpoint, MatrixReader, SourceFile, Tensor, unreadable

METADATA = ".metadata"
# With `use_collectives=False`, each rank writes one of these in its place.
RANK_METADATA = re.compile(r"__(0|[1-9][0-9]*)\.metadata")
_RANK_DATA = re.compile(r"__([0-9]+)_[0-9]+\.distcp")


class _Chunk(NamedTuple):
    """A tile of a tensor, and where it is in which file."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    file: str
    start: int
    size: int
    transforms: str


class _Entry(NamedTuple):
    """What one metadata file says of a tensor. `shape` is that of the whole."""

    shape: tuple[int, ...]
    dtype: str
    chunks: list[_Chunk]


class _Metadata(NamedTuple):
    entries: dict[str, _Entry | None]
    """None for a value that is not a tensor."""
    names: list[str]
    """All of its writer's state dict, also the tensors of which that rank held nothing."""


def read_distributed(folder: Path) -> Checkpoint:
    path, by_rank = folder / METADATA, _by_rank(folder, RANK_METADATA)
    if not path.exists() and not by_rank:
        raise InvalidModel(
            f"{folder} is a distributed checkpoint without its {METADATA}, which is hidden and "
            "written last; the save did not finish, or a copy left the file out"
        )

    @cache
    def source(name: str) -> SourceFile:
        if Path(name).name != name or not os.path.isfile(folder / name):
            raise InvalidModel(f"the distributed checkpoint {folder} lacks its file {name!r}")
        if is_safetensors(folder / name):
            raise InvalidModel(
                f"{folder} is a distributed checkpoint saved as SerializationFormat.SAFETENSORS, "
                "which is not read; save it in the default format, or with HuggingFaceStorageWriter"
            )
        return SourceFile(folder / name)

    ranks = [_read_metadata(by_rank[rank]) for rank in sorted(by_rank)]
    if path.exists():
        whole = _read_metadata(path)
        # Both kinds of save write the same data files, so the earlier one's metadata is stale.
        if ranks and not _chunks([whole]) <= _chunks(ranks):
            raise InvalidModel(
                f"{folder} holds both {METADATA} and __N{METADATA} files, from two saves that "
                "wrote over each other's data; remove the metadata of the earlier save"
            )
        return Checkpoint(_tensors([whole], source), [])
    tensors = _tensors(ranks, source)
    _refuse_gaps(folder, by_rank, ranks, tensors)
    note = (
        f"merged the metadata of {len(ranks)} rank{'s' * (len(ranks) > 1)}, which does not record "
        "their number; if a later rank had tables that these did not know of, nothing would show "
        "that its files are missing"
    )
    return Checkpoint(tensors, [note])


def _by_rank(folder: Path, pattern: re.Pattern[str]) -> dict[int, Path]:
    return {int(m[1]): path for path in folder.iterdir() if (m := pattern.fullmatch(path.name))}


def _refuse_gaps(
    folder: Path, present: Collection[int], ranks: Sequence[_Metadata], tensors: Sequence[Tensor]
) -> None:
    """A gap in any tensor shows a missing rank, which may have held other tables whole."""
    missing = next(rank for rank in range(len(present) + 1) if rank not in present)
    if missing <= max([*present, *_by_rank(folder, _RANK_DATA)]):
        raise InvalidModel(
            f"{folder} was saved with `use_collectives=False`, and lacks __{missing}{METADATA}; "
            f"rank {missing} did not finish its save, or a copy left the file out"
        )
    held = {name for rank in ranks for name in rank.entries}
    lost = [name for rank in ranks for name in rank.names if name not in held]
    lost += [t.name for t in tensors if t.problem and t.problem.endswith(PART_IS_MISSING)]
    if lost:
        raise InvalidModel(
            f"{folder} was saved with `use_collectives=False`, and its files do not hold all of "
            f"{lost[0]!r}; those of rank {missing} are missing, or some are from another save"
        )


def _read_metadata(path: Path) -> _Metadata:
    try:
        with SourceFile(path).open() as file, explaining_damage(path):
            return _metadata(attributes(unpickle(file)))
    except NeedsTrust as needed:
        raise InvalidModel(
            f"{path} holds {needed}, which could run code; torch writes none"
        ) from None


def _metadata(saved: dict[str, Any]) -> _Metadata:
    places = {}
    for key, place in saved["storage_data"].items():
        index = attributes(key)
        places[text(index["fqn"]), sizes(index.get("offset") or ())] = place
    entries: dict[str, _Entry | None] = {}
    for name, entry in saved["state_dict_metadata"].items():
        is_tensor = kind(entry) == "TensorStorageMetadata"
        entries[str(name)] = _entry(name, attributes(entry), places) if is_tensor else None
    # The default planner maps each flattened name to its path. Another may keep anything here.
    paths = saved.get("planner_data")
    pairs = paths.items() if isinstance(paths, dict) else ()
    return _Metadata(entries, [str(name) for name, path in pairs if isinstance(path, tuple)])


def _entry(name: str, fields: dict[str, Any], places: dict[Any, Any]) -> _Entry:
    properties, chunks = fields["properties"].state, []
    dtype = kind(properties["dtype"] if isinstance(properties, dict) else properties[0])
    for chunk in map(attributes, fields["chunks"]):
        offsets, shape = sizes(chunk["offsets"]), sizes(chunk["sizes"])
        if all(shape):
            place = attributes(places[name, offsets])
            start, size = sizes((place["offset"], place["length"]))
            transforms = ", ".join(place.get("transform_descriptors") or ())
            file = text(place["relative_path"])
            chunks.append(_Chunk(offsets, shape, file, start, size, transforms))
    return _Entry(sizes(fields["size"]), dtype, chunks)


def _chunks(files: Sequence[_Metadata]) -> set[tuple[str, _Chunk]]:
    entries = [(name, entry) for file in files for name, entry in file.entries.items() if entry]
    return {(name, chunk) for name, entry in entries for chunk in entry.chunks}


def _tensors(files: Sequence[_Metadata], source: Callable[[str], SourceFile]) -> list[Tensor]:
    by_name: dict[str, list[_Entry | None]] = {}
    for file in files:
        for name, entry in file.entries.items():
            by_name.setdefault(name, []).append(entry)
    tensors = []
    for name, found in by_name.items():
        if all(found):
            tensors.append(_joined(name, list(filter(None, found)), source))
        elif any(found) or name.endswith(".weight"):
            tensors.append(unreadable(name, (), "", NOT_A_TENSOR))
    return tensors


def _joined(name: str, entries: list[_Entry], source: Callable[[str], SourceFile]) -> Tensor:
    # A rank that holds nothing of a DTensor does not know its dtype.
    entries = [entry for entry in entries if entry.chunks] or entries
    shape, dtype, _ = entries[0]
    if any((entry.shape, entry.dtype) != (shape, dtype) for entry in entries):
        return unreadable(name, shape, dtype, "has different shapes or dtypes on different ranks")
    tiles = [
        Tile(chunk.offsets, _tile(name, dtype, chunk, source(chunk.file)))
        for entry in entries
        for chunk in entry.chunks
    ]
    return assemble(name, shape, dtype, tiles)


def _tile(name: str, dtype: str, chunk: _Chunk, file: SourceFile) -> Tensor:
    """Each chunk is a whole `torch.save` archive, somewhere in its rank's file."""
    _, shape, _, start, size, transforms = chunk
    if transforms:
        problem = f"was saved through {transforms}; save it without extensions"
        return unreadable(name, shape, dtype, problem)

    def open_rows() -> MatrixReader:
        with explaining_damage(file.path):
            try:
                tensor = tensor_from(name, load(file, start, size))
            except NeedsTrust:
                tensor = None
            if tensor is None or (tensor.shape, tensor.dtype) != (shape, dtype):
                raise ValueError(f"its part of {name!r} is not what {METADATA} describes")
        return tensor.open()

    return Tensor(name, shape, dtype, open_rows)
