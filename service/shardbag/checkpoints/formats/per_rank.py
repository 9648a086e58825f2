"""Joins the files that each rank saved with `torch.save`, which hold ShardedTensors or DTensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.formats.pickles import StandIn, attributes, kind, sizes
from shardbag.checkpoints.formats.tiles import Tile, assemble
from shardbag.checkpoints.formats.torch_tensors import subclass_of, tensor_from
from shardbag.checkpoints.tensors import Tensor, unreadable


@dataclass(frozen=True)
class Sharded:
    """The tiles that one rank holds of a tensor, if any. `shape` is that of the whole."""

    shape: tuple[int, ...]
    dtype: str
    tiles: list[Tile]
    rank: int
    world_size: int


@dataclass(frozen=True)
class RankFile:
    """The tensors in the file that one rank saved."""

    path: Path
    tensors: dict[str, Tensor | Sharded]

    @property
    def sharded(self) -> list[Sharded]:
        return [tensor for tensor in self.tensors.values() if isinstance(tensor, Sharded)]


def join_ranks(files: Sequence[RankFile]) -> list[Tensor]:
    if not files[0].sharded:
        return [tensor for tensor in files[0].tensors.values() if isinstance(tensor, Tensor)]
    _check_ranks(files)
    parts: dict[str, list[Tensor | Sharded]] = {}
    for file in files:
        for name, part in file.tensors.items():
            parts.setdefault(name, []).append(part)
    return [_joined(name, found) for name, found in parts.items()]


def _check_ranks(files: Sequence[RankFile]) -> None:
    paths: dict[int, Path] = {}
    world_size = max(tensor.world_size for tensor in files[0].sharded)
    for file in files:
        widest = max(file.sharded, key=lambda tensor: tensor.world_size)
        if widest.world_size != world_size or widest.rank in paths:
            raise InvalidModel(
                f"{paths.get(widest.rank, files[0].path)} and {file.path} are not from two ranks "
                "of one checkpoint; keep only one file a rank in the folder"
            )
        paths[widest.rank] = file.path
    if len(paths) < world_size:
        missing = next(rank for rank in range(world_size) if rank not in paths)
        raise InvalidModel(
            f"{files[0].path} is one of the files of {world_size} ranks, and that of rank "
            f"{missing} is missing; give a folder that holds all of them"
        )


def _joined(name: str, parts: list[Tensor | Sharded]) -> Tensor:
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        return unreadable(name, shape, parts[0].dtype, "has different shapes on different ranks")
    tiles = [
        tile
        for part in parts
        for tile in (part.tiles if isinstance(part, Sharded) else [Tile((0,) * len(shape), part)])
    ]
    # A rank that holds nothing of a DTensor does not know its dtype.
    dtype = next((tile.tensor.dtype for tile in tiles if all(tile.tensor.shape)), None)
    return assemble(name, shape, dtype or parts[0].dtype, tiles)


def sharded_from(name: str, value: Any) -> Sharded | None:
    """None if the value is not a sharded tensor."""
    subclass, held = subclass_of(value)
    if subclass == "DTensor":
        return _dtensor(name, attributes(held["_spec"]), held["_local_tensor"], value.args[2])
    if subclass != "ShardedTensor":
        return None
    shards, metadata, group = value.args[3][:3]
    tiles = [
        _tile(name, attributes(shard["metadata"])["shard_offsets"], shard["tensor"])
        for shard in map(attributes, shards)
    ]
    shape, ranks = sizes(attributes(metadata)["size"]), attributes(group)
    dtype = kind(attributes(metadata)["tensor_properties"].state[0])
    return Sharded(shape, dtype, tiles, int(ranks["global_rank"]), int(ranks["global_world_size"]))


def _dtensor(name: str, spec: dict[str, Any], local: Any, wrapper: tuple[Any, ...]) -> Sharded:
    dtype, shape, mesh = kind(wrapper[1]), sizes(wrapper[2]), attributes(spec["mesh"])
    if "_rank" not in mesh or "axes" not in attributes(mesh.get("_layout")):
        raise InvalidModel(
            f"{name!r} is a DTensor from a release of torch whose per-rank files cannot be read; "
            "save the model with torch.distributed.checkpoint"
        )
    subclass, held = subclass_of(local)
    if subclass == "LocalShardsWrapper":  # TorchRec's, which knows where its tiles belong
        chunks = map(attributes, attributes(held["_storage_meta"])["chunks"])
        pairs = zip(chunks, held["_local_shards"], strict=False)
        tiles = [_tile(name, chunk["offsets"], shard) for chunk, shard in pairs]
    elif mesh["_coordinate_on_dim"] is None:  # The rank is not in this tensor's mesh.
        tiles = []
    else:
        tiles = [_placed_tile(name, shape, spec["placements"], mesh, local)]
    return Sharded(shape, dtype, tiles, int(mesh["_rank"]), len(mesh["_flatten_rank_map"]))


def _placed_tile(
    name: str, shape: tuple[int, ...], placements: list[StandIn], mesh: dict[str, Any], local: Any
) -> Tile:
    """Each axis of the mesh cuts what the axes before it left, as `torch.chunk` does."""
    offsets, left = [0] * len(shape), list(shape)
    axes = attributes(mesh["_layout"])["axes"]
    for placement, axis, index in zip(placements, axes, mesh["_coordinate_on_dim"], strict=True):
        if kind(placement) == "Shard":
            dim = attributes(placement)["dim"]
            step = -(-left[dim] // math.prod(attributes(axis)["shape"]))
            skipped = min(step * index, left[dim])
            offsets[dim], left[dim] = offsets[dim] + skipped, min(step, left[dim] - skipped)
        elif kind(placement) != "Replicate":
            problem = f"is a DTensor placed as {kind(placement)}; save its `full_tensor()`"
            return Tile((0,) * len(shape), unreadable(name, shape, "", problem))
    return _tile(name, offsets, local)


def _tile(name: str, offsets: Any, value: Any) -> Tile:
    if (tensor := tensor_from(name, value)) is None:
        raise ValueError(f"a part of {name!r} is not a tensor")
    return Tile(sizes(offsets), tensor)
