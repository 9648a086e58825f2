"""Tells a checkpoint's format by its content, and picks the reader."""

from pathlib import Path

from shardbag.checkpoints.safetensors_file import read_safetensors, read_safetensors_index
from shardbag.checkpoints.tensors import Tensor
from shardbag.core.errors import InvalidModel
from shardbag.store.directory import MANIFEST, ModelDirectory

_INDEX_SUFFIX = ".safetensors.index.json"
_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".distcp")
_ZIP = b"PK\x03\x04"
_LEGACY_TORCH = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


def is_checkpoint(path: Path) -> bool:
    """Whether a path that may also be a model directory is meant as a checkpoint."""
    directory = ModelDirectory(path)
    if not directory.files.exists() or not path.is_dir():
        return path.exists()
    if directory.versions() or directory.files.exists(MANIFEST):
        return False
    return any(name.endswith(_SUFFIXES) for name in directory.files.entries())


def read_checkpoint(path: Path) -> list[Tensor]:
    """Every tensor in the checkpoint, in the order in which it was saved."""
    try:
        return _read_file(_file_in(path) if path.is_dir() else path)
    except OSError as error:
        raise InvalidModel(
            f"cannot read the checkpoint {error.filename or path}: {error.strerror or error}"
        ) from error


def _file_in(folder: Path) -> Path:
    names = sorted(path.name for path in folder.iterdir())
    if ".metadata" in names or any(name.endswith(".distcp") for name in names):
        raise InvalidModel(
            f"{folder} is a distributed checkpoint, which is not supported yet; "
            "gather the tables and save them whole"
        )
    if MANIFEST in names or ModelDirectory(folder).versions():
        raise InvalidModel(f"{folder} holds an imported model, not a checkpoint")
    indexes = [name for name in names if name.endswith(_INDEX_SUFFIX)]
    files = indexes or [name for name in names if name.endswith(_SUFFIXES)]
    if not files:
        raise InvalidModel(f"{folder} is a folder with no checkpoint in it")
    if len(files) > 1:
        raise InvalidModel(
            f"{folder} holds {len(files)} checkpoint files ({files[0]}, {files[1]}"
            f"{', ...' if files[2:] else ''}); name one. Per-rank files are not supported yet"
        )
    return folder / files[0]


def _read_file(path: Path) -> list[Tensor]:
    if path.name.endswith(_INDEX_SUFFIX):
        return read_safetensors_index(path)
    if path.exists() and not path.is_file():
        raise InvalidModel(f"{path} is not a regular file; a checkpoint cannot come from a pipe")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(_ZIP) or _LEGACY_TORCH in start:
        return _read_torch(path, zipped=start.startswith(_ZIP))
    if start[8:9] == b"{":
        return read_safetensors(path)
    if not start:
        raise InvalidModel(f"{path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InvalidModel(f"{path} is a Git LFS pointer; fetch the checkpoint with `git lfs pull`")
    raise InvalidModel(f"{path} is not a checkpoint: neither torch.save nor safetensors wrote it")


def _read_torch(path: Path, *, zipped: bool) -> list[Tensor]:
    try:
        from shardbag.checkpoints.torch_file import read_torch
    except ImportError as error:
        raise InvalidModel(
            f"{path} was written by torch.save, and reading it needs torch ({error}); "
            "install 'shardbag[cpu]', or give a safetensors file"
        ) from error
    return read_torch(path, zipped=zipped)
