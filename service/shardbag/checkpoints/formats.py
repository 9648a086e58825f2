"""Tells a checkpoint's format by its content, and picks the reader."""

from pathlib import Path

from shardbag.checkpoints.distributed import METADATA, read_distributed
from shardbag.checkpoints.per_rank import join_ranks
from shardbag.checkpoints.safetensors_file import read_safetensors, read_safetensors_index
from shardbag.checkpoints.tensors import Tensor
from shardbag.checkpoints.torch_archive import is_from_torch
from shardbag.checkpoints.torch_file import read_torch
from shardbag.core.errors import InvalidModel
from shardbag.store.directory import MANIFEST, ModelDirectory

_INDEX_SUFFIX = ".safetensors.index.json"
_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".distcp")


def is_checkpoint(path: Path) -> bool:
    """Whether a path that may also be a model directory is meant as a checkpoint."""
    directory = ModelDirectory(path)
    if not directory.files.exists() or not path.is_dir():
        return path.exists()
    if directory.versions() or directory.files.exists(MANIFEST):
        return False
    return any(name.endswith(_SUFFIXES) for name in directory.files.entries())


def read_checkpoint(path: Path, *, trust_pickle: bool = False) -> list[Tensor]:
    """Every tensor in the checkpoint, in the order in which it was saved."""
    try:
        return (_read_folder if path.is_dir() else _read_file)(path, trust_pickle)
    except OSError as error:
        raise InvalidModel(
            f"cannot read the checkpoint {error.filename or path}: {error.strerror or error}"
        ) from error


def _read_folder(folder: Path, trust_pickle: bool) -> list[Tensor]:
    names = sorted(path.name for path in folder.iterdir())
    if METADATA in names or any(name.endswith(".distcp") for name in names):
        return read_distributed(folder)
    if MANIFEST in names or ModelDirectory(folder).versions():
        raise InvalidModel(f"{folder} holds an imported model, not a checkpoint")
    indexes = [name for name in names if name.endswith(_INDEX_SUFFIX)]
    files = [folder / name for name in indexes or names if indexes or name.endswith(_SUFFIXES)]
    if not files:
        raise InvalidModel(f"{folder} is a folder with no checkpoint in it")
    if len(files) == 1:
        return _read_file(files[0], trust_pickle)
    ranks = []
    for file in files:
        saved = read_torch(file, trust_pickle) if is_from_torch(file) else None
        if saved is None or not saved.sharded:
            raise InvalidModel(
                f"{folder} holds {len(files)} checkpoint files, and {file.name} is not one rank's "
                "part of a sharded model; name one file, or a folder with only one file a rank"
            )
        ranks.append(saved)
    return join_ranks(ranks)


def _read_file(path: Path, trust_pickle: bool) -> list[Tensor]:
    if path.name.endswith(_INDEX_SUFFIX):
        return read_safetensors_index(path)
    if path.name == METADATA or path.suffix == ".distcp":
        raise InvalidModel(f"{path} is one file of a distributed checkpoint; give its folder")
    if path.exists() and not path.is_file():
        raise InvalidModel(f"{path} is not a regular file; a checkpoint cannot come from a pipe")
    if is_from_torch(path):
        return join_ranks([read_torch(path, trust_pickle)])
    with path.open("rb") as file:
        start = file.read(64)
    if start[8:9] == b"{":
        return read_safetensors(path)
    if not start:
        raise InvalidModel(f"{path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InvalidModel(f"{path} is a Git LFS pointer; fetch the checkpoint with `git lfs pull`")
    raise InvalidModel(f"{path} is not a checkpoint: neither torch.save nor safetensors wrote it")
