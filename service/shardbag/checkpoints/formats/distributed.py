"""Reads a folder from `torch.distributed.checkpoint`, saved by any number of ranks."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.formats.pickles import NeedsTrust, attributes, kind, sizes, unpickle
from shardbag.checkpoints.formats.safetensors_file import is_safetensors
from shardbag.checkpoints.formats.tiles import Tile, assemble
from shardbag.checkpoints.formats.torch_archive import explaining_damage, load
from shardbag.checkpoints.formats.torch_tensors import NOT_A_TENSOR, tensor_from
from shardbag.checkpoints.tensors import MatrixReader, SourceFile, Tensor, unreadable

METADATA = ".metadata"


def read_distributed(folder: Path) -> list[Tensor]:
    path = folder / METADATA
    if not path.exists() and any(folder.glob(f"__*{METADATA}")):
        raise InvalidModel(
            f"{folder} is a distributed checkpoint with a {METADATA} for each rank, which is not "
            "read; save it without `use_collectives=False`"
        )
    if not path.exists():
        raise InvalidModel(
            f"{folder} is a distributed checkpoint without its {METADATA}, which is hidden and "
            "written last; the save did not finish, or a copy left the file out"
        )

    @cache
    def source(name: str) -> SourceFile:
        if Path(name).name != name or not (folder / name).is_file():
            raise InvalidModel(f"the distributed checkpoint {folder} lacks its file {name!r}")
        if is_safetensors(folder / name):
            raise InvalidModel(
                f"{folder} is a distributed checkpoint saved as SerializationFormat.SAFETENSORS, "
                "which is not read; save it in the default format, or with HuggingFaceStorageWriter"
            )
        return SourceFile(folder / name)

    try:
        with SourceFile(path).open() as file, explaining_damage(path):
            return _tensors(attributes(unpickle(file)), source)
    except NeedsTrust as needed:
        raise InvalidModel(
            f"{path} holds {needed}, which could run code; torch writes none"
        ) from None


def _tensors(metadata: dict[str, Any], source: Callable[[str], SourceFile]) -> list[Tensor]:
    places = {}
    for key, place in metadata["storage_data"].items():
        index = attributes(key)
        places[index["fqn"], sizes(index.get("offset") or ())] = attributes(place)
    tensors = []
    for name, entry in metadata["state_dict_metadata"].items():
        if kind(entry) != "TensorStorageMetadata":
            if str(name).endswith(".weight"):
                tensors.append(unreadable(name, (), "", NOT_A_TENSOR))
            continue
        fields, tiles = attributes(entry), []
        properties = fields["properties"].state
        dtype = kind(properties["dtype"] if isinstance(properties, dict) else properties[0])
        for chunk in map(attributes, fields["chunks"]):
            offsets, shape = sizes(chunk["offsets"]), sizes(chunk["sizes"])
            if all(shape):
                place = places[name, offsets]
                file = source(place["relative_path"])
                tiles.append(Tile(offsets, _chunk(name, shape, dtype, file, place)))
        tensors.append(assemble(str(name), sizes(fields["size"]), dtype, tiles))
    return tensors


def _chunk(
    name: str, shape: tuple[int, ...], dtype: str, file: SourceFile, place: dict[str, Any]
) -> Tensor:
    """Each chunk is a whole `torch.save` archive, somewhere in its rank's file."""
    if transforms := place.get("transform_descriptors"):
        problem = f"was saved through {', '.join(transforms)}; save it without extensions"
        return unreadable(name, shape, dtype, problem)
    start, size = sizes((place["offset"], place["length"]))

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
