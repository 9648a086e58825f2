"""Tells a checkpoint's format by its content, and picks the reader."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.formats import folders
from shardbag.checkpoints.formats.distributed import read_distributed
from shardbag.checkpoints.formats.numpy_file import is_numpy, read_numpy
from shardbag.checkpoints.formats.parquet_folder import (
    check_is_plain_and_whole,
    is_parquet,
    parquet_files,
)
from shardbag.checkpoints.formats.parts import Index, PartFile, join_indexed, join_parts, read_index
from shardbag.checkpoints.formats.per_rank import join_ranks
from shardbag.checkpoints.formats.safetensors_file import is_safetensors, read_safetensors
from shardbag.checkpoints.formats.torch_archive import is_from_torch
from shardbag.checkpoints.formats.torch_file import read_torch
from shardbag.checkpoints.tensors import Checkpoint, Tensor, source_name
from shardbag.checkpoints.weight_forms import mark_computed_weights
from shardbag.store.directory import MANIFEST, ModelDirectory


def is_checkpoint(path: Path) -> bool:
    """Whether a path that may also be a model directory is meant as a checkpoint."""
    directory = ModelDirectory(path)
    if not directory.files.exists() or not path.is_dir():
        return path.exists()
    if directory.versions() or directory.files.exists(MANIFEST):
        return False
    found = folders.checkpoint_files(path), folders.checkpoint_folders(path), parquet_files(path)
    return any(map(any, found))


def refuse_source_as_model(path: Path) -> None:
    """If the model directory is left off a list of sources, the last of them takes its place."""
    # Whatever keeps it from being read is reported when the model is written.
    with suppress(OSError):
        if path.is_dir():
            if ModelDirectory(path).versions() or (path / MANIFEST).exists():
                return
            found = [*path.glob("*.np[yz]"), *folders.checkpoint_files(path), *parquet_files(path)]
        else:
            found = [path] if path.is_file() else []
        if found:
            raise InvalidModel(
                f"{path} is a source to import, and not a model directory "
                f"({folders.listing(found[:1])}); name the model directory last, after the sources"
            )


def open_sources(paths: Sequence[Path], *, trust_pickle: bool = False) -> Checkpoint:
    """Several as one. A checkpoint's names then start with its own, so that no two mix."""
    if len(paths) == 1:
        return open_checkpoint(paths[0], trust_pickle=trust_pickle)
    joined, by_name = Checkpoint([], []), dict[str, Path]()
    for path in paths:
        tensors, notes = open_checkpoint(path, trust_pickle=trust_pickle)
        name, has_arrays = source_name(path), any(tensor.origin for tensor in tensors)
        if name in by_name and has_arrays:
            raise InvalidModel(f"{by_name[name]} and {path} would both be named {name!r}")
        name = f"{name}_{len(by_name) + 1}" if name in by_name else name
        by_name[name] = path
        joined.notes.extend(notes)
        joined.tensors.extend(
            t if t.origin else replace(t, name=f"{name}.{t.name}") for t in tensors
        )
    return joined


def open_checkpoint(path: Path, *, trust_pickle: bool = False) -> Checkpoint:
    try:
        if (arrays := _read_arrays(path)) is not None:
            return Checkpoint(_with_text_names(path, arrays), [])
        tensors, notes = (_read_folder if path.is_dir() else _read_file)(path, trust_pickle)
    except OSError as error:
        raise InvalidModel(
            f"cannot read the checkpoint {error.filename or path}: {error.strerror or error}"
        ) from error
    return Checkpoint(mark_computed_weights(_with_text_names(path, tensors)), notes)


def _with_text_names(path: Path, tensors: list[Tensor]) -> list[Tensor]:
    """A pickle or a file's name can hold half of a surrogate pair, which cannot be written."""
    for tensor in tensors:
        try:
            tensor.name.encode()
        except UnicodeEncodeError:
            raise InvalidModel(f"{path}: the name {tensor.name!r} is not UTF-8 text") from None
    return tensors


def _read_arrays(path: Path) -> list[Tensor] | None:
    """None unless it is a NumPy file or a Parquet table."""
    if path.is_file() and is_numpy(path):
        return read_numpy(path)
    if not path.is_dir():
        files = [path] if is_parquet(path) else []
    elif files := [] if folders.checkpoint_files(path) else parquet_files(path):
        check_is_plain_and_whole(path)
    if not files:
        return None
    try:
        from shardbag.checkpoints.formats.parquet import read_parquet
    except ImportError as error:
        raise InvalidModel(
            f"{path} needs the parquet extra (`pip install '.[parquet]'`): {error}"
        ) from None
    return read_parquet(path, files)


def _read_folder(folder: Path, trust_pickle: bool) -> Checkpoint:
    is_imported = (folder / MANIFEST).exists() or ModelDirectory(folder).versions()
    if is_imported and not any(map(folders.is_distributed, folder.iterdir())):
        raise InvalidModel(f"{folder} holds an imported model, not a checkpoint")
    chosen, listed = folders.choose_files(folder), []
    if folders.is_distributed(chosen[0]):
        checkpoint = read_distributed(folder)
    elif folders.is_index(chosen[0]):
        index = read_index(chosen[0])
        checkpoint, listed = _read_indexed(index, trust_pickle), index.files
    else:
        checkpoint = _read_together(chosen, trust_pickle)
    if left := folders.left_in(folder, {*chosen, *listed}):
        checkpoint.notes.append(f"read {folders.listing(chosen)}, and left {folders.listing(left)}")
    return checkpoint


def _read_together(files: list[Path], trust_pickle: bool) -> Checkpoint:
    """Files without an index, which must show by name or content that they are one checkpoint."""
    if len(files) == 1 and not folders.is_named_as_part(files[0]):
        return _alone(_read_part(files[0], trust_pickle))
    if folders.are_numbered_parts(files):
        return join_parts([_read_part(file, trust_pickle) for file in files])
    if all(map(is_safetensors, files)) and not any(map(folders.is_named_as_part, files)):
        parts = list(map(read_safetensors, files))
        if all(part.offsets for part in parts):
            return join_parts(parts)
    ranks = []
    for file in files:
        saved = read_torch(file, trust_pickle) if is_from_torch(file) else None
        if saved is None or not saved.sharded:
            raise InvalidModel(
                f"{file.parent} holds {len(files)} checkpoint files, and {file.name} is not one "
                f"rank's part of a sharded model with the others ({folders.listing(files)}); "
                "name one file, or a folder with only one checkpoint's files"
            )
        ranks.append(saved)
    return Checkpoint(join_ranks(ranks), [])


def _read_file(path: Path, trust_pickle: bool) -> Checkpoint:
    if folders.is_index(path):
        return _read_indexed(read_index(path), trust_pickle)
    if folders.is_distributed(path):
        raise InvalidModel(f"{path} is one file of a distributed checkpoint; give its folder")
    part, index = _read_part(path, trust_pickle), folders.index_of(path)
    if index and len(index.files) > 1:
        raise InvalidModel(
            f"{path} is one of a checkpoint's {len(index.files)} files; give {index.path}"
        )
    if folders.is_named_as_part(path) or _holds_tiles(part):
        raise InvalidModel(
            f"{path} is only one part of a checkpoint; give the folder {path.absolute().parent}, "
            "with all the parts in it"
        )
    return join_indexed(index, [part]) if index and part.offsets else _alone(part)


def _alone(part: PartFile) -> Checkpoint:
    checkpoint = join_parts([part])
    if others := folders.other_ranks(part.path):
        checkpoint.notes.append(
            f"left what other ranks saved ({folders.listing(others)}); if the tables were cut "
            "among the ranks, these are only one rank's parts of them"
        )
    return checkpoint


def _holds_tiles(part: PartFile) -> bool:
    """The first rank's tiles start at 0, so only the files beside it show that they are tiles."""
    if not part.offsets:
        return False
    parts = [part]
    for path in part.path.parent.glob("*.safetensors"):
        with suppress(InvalidModel, OSError):
            parts += [read_safetensors(path)] if path.is_file() else []
    return any(any(each.offsets.get(name, ())) for each in parts for name in part.offsets)


def _read_indexed(index: Index, trust_pickle: bool) -> Checkpoint:
    return join_indexed(index, [_read_part(file, trust_pickle) for file in index.files])


def _read_part(path: Path, trust_pickle: bool) -> PartFile:
    if path.exists() and not path.is_file():
        raise InvalidModel(f"{path} is not a regular file; a checkpoint cannot come from a pipe")
    if is_from_torch(path):
        return PartFile(path, join_ranks([read_torch(path, trust_pickle)]))
    if is_safetensors(path):
        return read_safetensors(path)
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise InvalidModel(f"{path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InvalidModel(f"{path} is a Git LFS pointer; fetch the checkpoint with `git lfs pull`")
    raise InvalidModel(
        f"{path} is not a checkpoint: neither torch.save nor safetensors wrote it, "
        "and it is not a NumPy or Parquet file"
    )
