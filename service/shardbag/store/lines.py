"""Finds a model directory's lines of versions, keeps one in service, and goes back to one."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from shardbag.base.errors import InvalidModel
from shardbag.model.line import Line
from shardbag.store.activations import VersionId
from shardbag.store.backends.failures import skip_unusable
from shardbag.store.directory import Lineage, ModelDirectory
from shardbag.store.manifest import Manifest


class LineHead(NamedTuple):
    """A line, and its newest version that is not behind."""

    line: Line
    newest: VersionId


def line_heads(directory: ModelDirectory, unusable: list[int] | None = None) -> Iterator[LineHead]:
    """The newest line first. It reads about one manifest of each.

    It skips those that it cannot use, and adds their numbers to `unusable`.
    """
    done: list[Line] = []
    done_uids: set[str] = set()
    known = {line.uid: line for line in filter(None, [directory.records.latest().pinned_line])}
    for number in reversed(directory.numbers()):
        done = [line for line in done if line.first <= number]
        if any(line.has(number) for line in done):
            continue
        with skip_unusable():
            line = directory.line_of(manifest := directory.manifest(number))
            line = known[line.uid] = line.with_runs(known.get(line.uid, line).runs)
            if not manifest.is_behind and line.uid not in done_uids:
                done_uids.add(line.uid)
                done.append(line)
                yield LineHead(line, VersionId(number, manifest.uid))
            continue
        if unusable is not None:
            unusable.append(number)


def find_heads(
    directory: ModelDirectory, uids: Collection[str], number: int
) -> dict[str, LineHead]:
    """The lines with these uids, and that of version `number`."""
    found, has_number = {}, False
    for head in line_heads(directory):
        if head.line.uid in uids or head.line.has(number):
            found[head.line.uid] = head
            has_number |= head.line.has(number)
        if has_number and found.keys() >= set(uids):
            break
    return found


def kept_beside_wanted(directory: ModelDirectory) -> list[Manifest]:
    """The newest version of each kept line that needs memory of its own."""
    wanted = directory.wanted()
    heads = find_heads(directory, wanted.kept, wanted.version).values() if wanted.kept else ()
    return [
        directory.manifest(head.newest.number)
        for head in heads
        if not head.line.has(wanted.version)
    ]


def check_base(directory: ModelDirectory, newest: Manifest, base: int) -> None:
    """Refuse to write on top of another line than that of version `base`."""
    if isinstance(base, bool) or not hasattr(base, "__index__"):
        raise InvalidModel(f"base must be a version's number, not {base!r:.80}")
    if not (line := directory.line_of(newest)).has(base):
        raise InvalidModel(
            f"the newest version of {directory}, {newest.version}, is in the line of versions "
            f"{line}, and version {base} is not; its rows would not fit that line's dense layers"
        )


def keep(directory: ModelDirectory, version: int, is_kept: bool = True) -> LineHead:
    """Have shards hold the newest version of this one's line, and prunes spare it. Or no longer."""
    directory.wanted()  # Refuses what is no model directory.
    while True:
        last = directory.records.latest()
        head = next((each for each in line_heads(directory) if each.line.has(version)), None)
        if head is None or head.newest.number in last.retired:
            raise InvalidModel(
                f"{directory} has no version of a line that version {version} is in; "
                "`shardbag inspect` lists them"
            )
        if is_kept:
            directory.whole_chain(head.newest.number, last)
        others = tuple(uid for uid in last.kept if uid != head.line.uid)
        kept = (*others, head.line.uid) if is_kept else others
        if directory.records.append(replace(last, number=last.number + 1, kept=kept)):
            return head


def revert(directory: ModelDirectory, version: int) -> Manifest:
    """Add an empty row update on top of this version, which makes its rows the newest again."""
    with directory.holding(version):
        while True:
            last = directory.records.latest()
            source = directory.whole_chain(version, last)[-1]
            # A prune that chose its versions before the hold cannot take this number, so it
            # chooses again.
            if directory.records.append(replace(last, number=last.number + 1)):
                return directory.append(source.schema, [], partial(Lineage, source))
