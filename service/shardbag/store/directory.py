"""A model's numbered versions: finding them, choosing one, and adding the next."""

import math
import re
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from shardbag.base.errors import InvalidModel
from shardbag.base.signed_json import is_text
from shardbag.model.id_map import IdMap
from shardbag.model.line import Line
from shardbag.model.schema import Schema
from shardbag.store.activations import Activation, ActivationLog, ActivationRecord, VersionId
from shardbag.store.backends.failures import StoreUnavailable, skip_unusable
from shardbag.store.backends.interface import open_files
from shardbag.store.backends.manifest_cache import ManifestCache, UnusableManifest
from shardbag.store.blocks import blocks_of, check_size
from shardbag.store.datafile import DataFileWriter, PackedRows, TensorToWrite, full_tensors
from shardbag.store.keyed.layout import SortedRows
from shardbag.store.manifest import MANIFEST as MANIFEST
from shardbag.store.manifest import Manifest, encode_manifest, requirements
from shardbag.store.packing import pack_fallback_rows

_NUMBER = re.compile(r"[1-9][0-9]{0,17}")  # Longer ones would not fit in a message.


@dataclass(frozen=True)
class Lineage:
    """Which version a new one builds on. With no `parent`, it is a full version.

    `is_behind` is as in `Manifest`.
    """

    parent: Manifest | None = None
    is_behind: bool = False
    same_rows_as: Manifest | None = None
    """For a compaction: the version that it folds, whose line it stays in."""
    short_updates: bool = False
    """For an import. All other versions inherit it."""


def line_of_chain(chain: Sequence[Manifest], before: Line | None = None) -> Line:
    """The line of the last link. `before` is that of the first link's parent, if it has one."""
    line = before or Line(chain[0].uid, ())
    for link in chain:
        line = link.line or line.with_version(link.version)
    return line


class ModelDirectory:
    """The numbered versions of one model, on a disk or in a bucket.

    Each call sees what is there now, but downloads and decodes no manifest that it still has.
    """

    def __init__(
        self, path: str | Path, cache_dir: str | Path | None = None, cache_volume: bool = False
    ) -> None:
        """`cache_dir` keeps rows from object storage and, with `cache_volume`, from a folder."""
        self.files = open_files(path, cache_dir, cache_volume)
        self.records = ActivationLog(self.files)
        self._manifests = ManifestCache(self.files)
        self._first: Manifest | None = None
        """The oldest readable version when it was last looked for, which named the model."""
        self._last_chain: list[Manifest] = []
        """Only keeps its manifests in the cache, as the next chain is mostly the same."""

    def __str__(self) -> str:
        return self.files.describe()

    def versions(self) -> list[int]:
        """The versions that have a manifest, oldest first."""
        return [number for number in self.numbers() if self.files.exists(f"{number}/{MANIFEST}")]

    def manifest(self, version: int) -> Manifest:
        manifest = self._read(version)
        if self._first and manifest.model_id == self._first.model_id:
            return manifest
        first = self._first = self._first_readable(self.numbers()) or manifest
        if manifest.model_id != first.model_id:
            raise InvalidModel(
                f"{self.files.describe(str(version))} belongs to another model "
                f"({manifest.name!r}, id {manifest.model_id}) than version {first.version} "
                f"({first.name!r}, id {first.model_id}); remove it, and import its checkpoint here"
            )
        return manifest

    def newest(self) -> Manifest:
        while True:
            newest = self._newest_version()
            try:
                return self.manifest(newest.number)
            except StoreUnavailable:
                raise
            except InvalidModel:
                if self._find_newest() == newest:  # Else it was replaced and pruned meanwhile.
                    raise

    def wanted(self) -> Activation:
        """The version to serve. It may prove unusable: that is for whoever loads it to report."""
        record = self.records.latest()
        if record.pinned is not None:
            uid = record.pinned_uid or self._uid_of(record.pinned)
            return Activation(record.epoch, record.pinned, True, uid, record.kept)
        number, uid = self._newest_version()
        return Activation(record.epoch, number, False, uid, record.kept)

    def activate(self, version: int | None) -> Activation:
        """Pin a version, or with None follow the newest again."""
        while True:
            last = self.records.latest()
            if version is None:
                (number, uid), line = self._newest_version(), None
            else:
                pinned = self.whole_chain(version, last)[-1]
                number, uid, line = version, pinned.uid, self._whole_line(pinned, self.numbers())
            pin = version, last.retired, "" if version is None else uid, last.kept, line
            if not self.records.append(ActivationRecord(last.number + 1, last.epoch + 1, *pin)):
                continue
            if version is None or self.files.exists(f"{version}/{MANIFEST}"):
                return Activation(last.epoch + 1, number, version is not None, uid, last.kept)
            # On a full disk, a prune has to remove a version before it can record that.
            self.records.append(replace(last, number=last.number + 2, epoch=last.epoch + 2))

    def line_of(self, manifest: Manifest) -> Line:
        """As far as this version. Where no line is recorded, a full version starts one."""
        if manifest.line:
            return manifest.line
        return line_of_chain(self.chain(manifest.version))

    def chain(self, version: int) -> list[Manifest]:
        """The full version that this one builds on, then each row update up to this one."""
        chain = [self.manifest(version)]
        while chain[-1].parent is not None:
            chain.append(self._parent(chain[-1]))
        chain.reverse()
        self._last_chain = chain.copy()
        return chain

    def check_size(self, manifest: Manifest) -> None:
        """Refuses a version whose data file is not all there."""
        name = manifest.data_path
        check_size(manifest, self.files.size(name), self.files.describe(name))

    def read_part(
        self, manifest: Manifest, part: str, table: str, start: int = 0, stop: int | None = None
    ) -> Iterator[bytes]:
        """Bytes of one part of a table, by default all, a checked block at a time."""
        name, offset = manifest.data_path, manifest.data.parts[part][table].offset
        for block in blocks_of(manifest, part, table, start, stop):
            data = self.files.read(name, block)
            block.check(data, self.files.describe(name))
            before = block.start - offset
            yield data[max(start - before, 0) : None if stop is None else stop - before]

    def publish(
        self,
        schema: Schema,
        rows: PackedRows,
        id_maps: Mapping[str, IdMap] = {},
        keyed: Mapping[str, SortedRows] = {},
        short_updates: bool = False,
    ) -> Manifest:
        """Add the next version, streaming its rows. On any failure, nothing is added.

        `keyed` has the keyed tables, and `rows` gives all others.
        Writers may run at once: each gets a number of its own, in the order in which they finish.
        """
        if not isinstance(short_updates, bool):
            raise InvalidModel(f"short_updates must be True or False, not {short_updates!r:.80}")
        for table in schema.tables:
            if not all(map(is_text, (table.name, *table.feature_names))):
                raise InvalidModel(f"table {table.name!r}: a name is not valid Unicode")
            if not all(math.isfinite(w) for weights in table.position_weights for w in weights):
                raise InvalidModel(f"table {table.name!r}: a position weight is not finite")
            if table.keyed:
                pack_fallback_rows(table)  # Refuses what the table's dtype cannot hold.
        tensors = full_tensors(schema, rows, id_maps, keyed)
        return self.append(schema, tensors, lambda: Lineage(short_updates=short_updates))

    def append(
        self, schema: Schema, tensors: Sequence[TensorToWrite], lineage: Callable[[], Lineage]
    ) -> Manifest:
        """Write a data file, and commit it under the next number.

        `lineage` is asked before each try, and may raise. The try succeeds only if no version has
        been added since, so its answer still holds.
        """
        self._refuse_version_folder()
        self._identity(self.numbers())  # Fail before the long write, not after it.
        uid = uuid.uuid4().hex
        file = f"rows-{uid}.safetensors"
        writer = DataFileWriter(tensors)
        with self.files.draft(uid, self._find_newest().number, writer.size) as draft:
            draft.write(file, writer.stream())
            while True:
                # A pinned number stays taken, even if its folder was deleted.
                version = max([*(numbers := self.numbers()), self._pinned_number()]) + 1
                model_id, name = self._identity(numbers)
                chosen = lineage()
                parent, source = chosen.parent, chosen.same_rows_as or chosen.parent
                line = self._whole_line(source, numbers) if source else Line(uid, ())
                is_short = (source or chosen).short_updates
                manifest = Manifest(
                    model_id=model_id,
                    name=name,
                    version=version,
                    uid=uid,
                    created=datetime.now(UTC).isoformat(timespec="seconds"),
                    schema=schema,
                    data=writer.written(file, draft.in_data_folder),
                    parent=parent.uid if parent else None,
                    parent_version=parent.version if parent else None,
                    requires=requirements(schema, is_update=parent is not None),
                    is_behind=chosen.is_behind,
                    line=line.with_version(version),
                    short_updates=is_short,
                    tables_from=_full_version(parent) if parent and is_short else None,
                )
                if draft.commit(version, encode_manifest(manifest)):
                    return manifest

    @contextmanager
    def holding(self, version: int | None = None) -> Iterator[None]:
        """Meanwhile, a prune spares this version, by default the newest, and all that follow it."""
        newest = self._newest_version().number
        with self.files.draft(uuid.uuid4().hex, min(max(version or newest, 1), newest), 0):
            yield

    def _whole_line(self, member: Manifest, numbers: list[int]) -> Line:
        """Its line with the later versions too, all of which the last of them lists."""
        line, others = self.line_of(member), list[Line]()
        # A pin remembers those that have been pruned since.
        with skip_unusable():
            if (pinned := self.records.latest().pinned_line) and pinned.uid == line.uid:
                line = line.with_runs(pinned.runs)
        for number in reversed(numbers[bisect_right(numbers, member.version) :]):
            others = [other for other in others if other.first <= number]
            if not any(other.has(number) for other in others):
                with skip_unusable():
                    others.append(self.line_of(self._read(number)))
                    if others[-1].uid == line.uid:
                        return line.with_runs(others[-1].runs)
        return line

    def _find_newest(self) -> VersionId:
        """Number 0 if there is none."""
        while True:
            numbers = self.numbers()
            try:
                if version := next(filter(None, map(self._as_newest, reversed(numbers))), None):
                    return version
            except InvalidModel as error:
                if isinstance(error, StoreUnavailable) or self.numbers() == numbers:
                    raise
            else:
                if self.numbers() == numbers:  # Else a prune may have removed what we listed.
                    return VersionId(0, "")

    def _as_newest(self, version: int) -> VersionId | None:
        """None if it cannot be the newest."""
        try:
            manifest = self._manifests.read(version)
        except UnusableManifest:
            return VersionId(version, "")  # Falling back in silence would hide the damage.
        return None if manifest is None or manifest.is_behind else manifest.id

    def _uid_of(self, version: int) -> str:
        with skip_unusable():
            return self._read(version).uid
        return ""

    def _pinned_number(self) -> int:
        with skip_unusable():  # A damaged record must not keep new versions out.
            return self.records.latest().pinned or 0
        return 0

    def _newest_version(self) -> VersionId:
        if (version := self._find_newest()).number:
            return version
        if not self.files.exists():
            raise InvalidModel(f"the model directory {self} does not exist")
        self._refuse_version_folder()
        raise InvalidModel(
            f"{self} is not a model directory: it holds no version, such as 1/{MANIFEST}; "
            "make one with `shardbag import`, or serve a folder of them with --root"
        )

    def whole_chain(self, version: int, last: ActivationRecord) -> list[Manifest]:
        """Refuses a version that lacks a file, or that a prune is removing."""
        if version in last.retired or not self.files.exists(f"{version}/{MANIFEST}"):
            newest = self._newest_version().number
            raise InvalidModel(
                f"{self} has no version {version}; its newest is {newest}, "
                "and `shardbag inspect` lists them all"
            )
        chain = self.chain(version)
        for link in chain:
            self.check_size(link)
        return chain

    def _parent(self, child: Manifest) -> Manifest:
        assert child.parent and child.parent_version
        if (parent := self._manifests.known(VersionId(child.parent_version, child.parent))) is None:
            try:
                parent = self._read(child.parent_version)
            except InvalidModel as error:
                raise type(error)(f"{_builds_on(child)}: {error}") from None
        if parent.uid != child.parent or parent.schema != child.schema:
            raise InvalidModel(
                f"{_builds_on(child)}, but {self} holds another version under that number"
            )
        return parent

    def numbers(self) -> list[int]:
        """Every number that is taken, also by a folder that is still being copied in."""
        return sorted(map(int, filter(_NUMBER.fullmatch, self.files.entries())))

    def _read(self, version: int) -> Manifest:
        if (manifest := self._manifests.read(version)) is None:
            raise self._manifests.missing(version)
        return manifest

    def _first_readable(self, numbers: list[int]) -> Manifest | None:
        """The oldest version says which model this is. Damage to it must not block later ones."""
        for version in numbers:
            with skip_unusable():
                return self._read(version)
        return None

    def _identity(self, numbers: list[int]) -> tuple[str, str]:
        """The model id and name for a new version."""
        first = self._first_readable(numbers)
        if not first and (versions := self.versions()):
            # Raises why it is unreadable, unless another writer has only just added it.
            first = self._first_readable(versions) or self._read(versions[0])
        return (first.model_id, first.name) if first else (uuid.uuid4().hex, self.files.name)

    def _refuse_version_folder(self) -> None:
        if self.files.name.isdigit() and self.files.exists(MANIFEST):
            raise InvalidModel(f"{self} is one version of a model; give the folder above it")


def _builds_on(update: Manifest) -> str:
    return f"version {update.version} is a row update of version {update.parent_version}"


def _full_version(member: Manifest) -> VersionId | None:
    """The start of its chain, if it is that or names it."""
    return member.id if member.parent is None else member.tables_from
