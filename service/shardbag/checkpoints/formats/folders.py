"""Tells from their names which of a folder's files make one checkpoint."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.formats.distributed import METADATA, RANK_METADATA
from shardbag.checkpoints.formats.parts import Index, read_index

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pt2", ".distcp")
# A variant's name, such as fp16, may stand on either side of "index".
_INDEX = re.compile(r".*\.(safetensors|bin|pth?)(\.\w+)?\.index(\.\w+)?\.json")
# What Hugging Face's Trainer saves beside a model, and exported programs.
_NOT_WEIGHTS = re.compile(
    r"(optimizer|scheduler|scaler|training_args|rng_state(_\d+)?)\.(pth?|bin)|.*\.pt2"
)
# As in model-00001-of-00002.bin. HuggingFaceStorageWriter puts shard-00001- in front for rank 0.
_NUMBERED = re.compile(
    r"(?:shard-(?P<rank>\d{5})-)?(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5,6})(?P<end>\..*)"
)
_RANK = re.compile(r"(?:(?<=rank)|(?<=rank[_-])|(?<=consolidated\.))\d+")


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name))


def is_distributed(path: Path) -> bool:
    is_metadata = path.name == METADATA or bool(RANK_METADATA.fullmatch(path.name))
    return is_metadata or path.suffix == ".distcp"


def checkpoint_files(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if (path.suffix in _SUFFIXES or is_index(path) or is_distributed(path))
        and not path.is_dir()
    )


def checkpoint_folders(folder: Path) -> Iterator[Path]:
    """The folders just below this one that hold checkpoint files, such as checkpoint-500."""
    for path in sorted(folder.iterdir()):
        with suppress(PermissionError):
            if path.is_dir() and not path.name.startswith(".") and checkpoint_files(path):
                yield path


def choose_files(folder: Path) -> list[Path]:
    """A distributed checkpoint's files, or one index, or else the files that may hold weights."""
    files = checkpoint_files(folder)
    if not files:
        below = list(checkpoint_folders(folder))
        hint = f"; name one of the folders in it: {listing(below)}" if below else ""
        raise InvalidModel(f"{folder} is a folder with no checkpoint in it{hint}")
    if distributed := list(filter(is_distributed, files)):
        return distributed
    files = [path for path in files if not _NOT_WEIGHTS.fullmatch(path.name)] or files
    if not (indexes := list(filter(is_index, files))):
        return files
    usual = [path for path in indexes if path.name.endswith(".safetensors.index.json")]
    if len(usual) == 1:
        return usual
    listed = {file for path in indexes for file in read_index(path).files}
    if len(candidates := [path for path in files if path not in listed]) > 1:
        raise InvalidModel(f"{folder} holds several checkpoints; name one: {listing(candidates)}")
    return candidates


def left_in(folder: Path, taken: Collection[Path]) -> list[Path]:
    """What else in the folder may be a checkpoint. Indexes come first, as they say the most."""
    files = sorted(checkpoint_files(folder), key=lambda path: not is_index(path))
    return [path for path in [*files, *checkpoint_folders(folder)] if path not in taken]


def index_of(path: Path) -> Index | None:
    """The index beside a file that lists it, if one does."""
    for other in filter(is_index, sorted(path.parent.glob("*.json"))):
        # A damaged index, perhaps of another checkpoint, says nothing of this file.
        with suppress(InvalidModel):
            if path in (index := read_index(other)).files:
                return index
    return None


def is_named_as_part(path: Path) -> bool:
    match = _NUMBERED.fullmatch(path.name)
    return bool(match and (match["rank"] or int(match["count"]) > 1))


def are_numbered_parts(files: Sequence[Path]) -> bool:
    """Whether the names are those of one checkpoint's parts. Refuses them if one is missing."""
    names = [match for path in files if (match := _NUMBERED.fullmatch(path.name))]
    series = {(not name["rank"], name["stem"], name["count"], name["end"]) for name in names}
    if len(names) < len(files) or len(series) > 1:
        return False
    folder, count = files[0].parent, int(names[0]["count"])
    ranks = {int(name["rank"]) for name in names if name["rank"]}
    if absent := set(range(1, max(ranks, default=0))) - ranks:
        raise InvalidModel(
            f"{folder} has no file shard-{min(absent):05}-*, so that of rank {min(absent) - 1} is "
            "missing; if that rank had nothing to save, save with `enable_consolidation=True`"
        )
    if absent := set(range(1, count + 1)) - {int(name["number"]) for name in names}:
        raise InvalidModel(
            f"{folder} holds a checkpoint in {count} parts, and part {min(absent)} is missing; "
            "give a folder that holds all of them"
        )
    return True


def other_ranks(path: Path) -> list[Path]:
    """Files whose paths differ from this one's only by a rank's number, as mp_rank_01/a.pt."""
    path = path.absolute()
    for named in (path, path.parent):
        if _RANK.search(named.name):
            shared = _RANK.split(named.name)
            peers = (peer for peer in named.parent.glob("*") if _RANK.split(peer.name) == shared)
            return sorted(peer for peer in peers if peer != named)
    return []


def listing(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - 6} more" if len(paths) > 6 else ""
    return ", ".join(repr(path.name + "/" * path.is_dir()) for path in paths[:6]) + more
