"""Loads any version by the least work: from rows that the shard holds, or else from the files.

A version's *chain* is the full version that it builds on, then each row update up to itself. If a
copy of that full version is held, only updates are applied to it, or undone.
"""

import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from shardbag.base.errors import Error, InvalidModel, Overloaded
from shardbag.base.sizes import format_bytes
from shardbag.model.cost import held_row_bytes
from shardbag.model.line import Line
from shardbag.model.model import Model
from shardbag.model.plan import Piece, Plan
from shardbag.store.activations import VersionId
from shardbag.store.backends.failures import skip_unusable
from shardbag.store.blocks import abandoned
from shardbag.store.directory import ModelDirectory, line_of_chain
from shardbag.store.manifest import Manifest
from shardbag_shards.kernels.interface import DoesNotFit
from shardbag_shards.versions.background import in_background
from shardbag_shards.versions.changes import by_row, changes_in, changes_that_undo, spare_rows_for
from shardbag_shards.versions.loaded_version import (
    Hardware,
    LoadedVersion,
    Planning,
    content_ids,
    load,
)
from shardbag_shards.versions.memory import SharedMemory
from shardbag_shards.versions.overlay import OutOfSpareRows
from shardbag_shards.versions.policy import MAX_UNUSED_VERSIONS

log = logging.getLogger(__name__)

_Versions = Sequence[LoadedVersion]


class LoadOutcome(NamedTuple):
    """What one load achieved. It may have both versions and an error, if it failed part way."""

    loaded: list[LoadedVersion]
    """The version and some on the way to it; after a failure, those that came before it."""
    error: Error | None
    ruled_out: list[int]
    """After a failure: the version, and the others that would fail in the same way."""


class Loader:
    """Loads one slot's versions, and never changes what a version that is held answers.

    Its methods block, and only one may run at a time.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        slot: int,
        planning: Planning,
        hardware: Hardware,
        memory: SharedMemory | None = None,
    ) -> None:
        self._directory, self._slot = directory, slot
        self._planning, self._hardware = planning, hardware
        self.memory = memory or SharedMemory()
        self.give_up = threading.Event()
        """Any thread may set it, to end the load of a full version early."""
        self.model, manifest = self._first_model()
        """The one that was planned last. Every version must have its id."""
        self.bytes_by_slot = slot_bytes(self.model.plan, manifest)
        """What the model takes on every slot: as first planned, and then as last loaded."""

    def load(self, version: VersionId, held: _Versions, is_urgent: bool) -> LoadOutcome:
        """Errors are returned, not raised. An urgent load does not give way to lookups."""
        chain: list[Manifest] = []
        reached: deque[LoadedVersion] = deque()
        try:
            chain = self._chain(version)
            extra_rows: list[int] = []
            start = self._start_of(chain, held)
            while True:
                # Other shards may stop at any of the updates, and routers need one in common.
                reached = deque(maxlen=1 if start is None else MAX_UNUSED_VERSIONS)
                if start is None:
                    start = self._load_full(chain[0], held, extra_rows, is_urgent)
                    reached.append(start)
                try:
                    reached.extend(self._apply_updates(start, chain))
                    return LoadOutcome(list(reached), None, [])
                except OutOfSpareRows as error:
                    if extra_rows:
                        raise
                    log.warning("%s; loading version %d afresh, with more", error, version.number)
                # Once more, from a new copy with enough spare rows for the whole chain.
                extra_rows = spare_rows_for(self._directory, chain[1:], self._pieces(start.model))
                start = None
        except Exception as error:
            good = reached[-1].model.version if reached else 0
            ruled_out = [link.version for link in chain if link.version > good]
            return LoadOutcome(list(reached), _without_frames(error), ruled_out or [version.number])

    def _chain(self, version: VersionId) -> list[Manifest]:
        chain = self._directory.chain(version.number)
        if chain[-1].uid != version.uid:
            raise InvalidModel(
                f"{self._directory} now holds another version under the number {version.number}; "
                "if that one is to be pinned, activate it"
            )
        return chain

    def _start_of(self, chain: list[Manifest], held: _Versions) -> LoadedVersion | None:
        """A version on the latest copy of the chain's full version, if that can reach the end."""
        same_base = [each for each in held if each.copy.chain[0].uid == chain[0].uid]
        if (start := max(same_base, key=lambda each: each.copy.number, default=None)) is None:
            return None
        # Only an update's own file says which rows to put back, and it may have been deleted.
        to_undo = start.copy.chain[_shared_links(start.copy.chain, chain) :]
        return start if all(self._directory.files.exists(u.data_path) for u in to_undo) else None

    def _load_full(
        self,
        manifest: Manifest,
        held: _Versions,
        extra_rows: list[int],
        is_urgent: bool,
    ) -> LoadedVersion:
        """A new copy of a full version's rows, from its file."""

        def work() -> LoadedVersion:
            abandoned.set(self.give_up)
            model = self._plan(manifest)
            self._check_memory(model, manifest, held)
            loaded = load(self._directory, manifest, model, self._slot, self._hardware, extra_rows)
            self.bytes_by_slot = slot_bytes(model.plan, manifest)
            return loaded

        try:
            is_serving = held or self.memory.is_serving
            return in_background(work) if is_serving and not is_urgent else work()
        except DoesNotFit as error:
            if not held:
                raise
            newest = max(each.model.version for each in held)
            raise DoesNotFit(
                f"it does not fit beside version {newest}, which stays in service; "
                f"restart the replicas one at a time to change over ({error})"
            ) from None

    def _apply_updates(
        self, start: LoadedVersion, chain: list[Manifest]
    ) -> Iterator[LoadedVersion]:
        """Take `start`'s copy of the rows to the chain's end, giving each version on the way."""
        copy, directory, pieces = start.copy, self._directory, self._pieces(start.model)
        shared, keyed = _shared_links(copy.chain, chain), start.locator.keyed
        if undone := copy.chain[shared:]:
            kept = chain[1:shared]
            restored = changes_that_undo(directory, undone, kept, pieces, start.pooler, keyed)
            copy.overlay.apply(by_row(restored, keyed))
        copy.chain = chain[:shared]
        contents, line = content_ids(copy.chain), line_of_chain(copy.chain)
        if shared == len(chain):
            yield _updated(start, chain[-1], contents, line)
        for update in chain[shared:]:
            copy.overlay.apply(by_row(changes_in(directory, update, pieces), keyed))
            copy.chain.append(update)
            contents, line = content_ids([update], contents), line_of_chain([update], line)
            yield _updated(start, update, contents, line)

    def _pieces(self, model: Model) -> list[Piece]:
        return model.plan.by_shard[self._slot]

    def _plan(self, manifest: Manifest) -> Model:
        if manifest.model_id != self.model.id:
            raise InvalidModel(
                f"{self._directory} now holds another model, with id {manifest.model_id}; "
                "restart the shards and routers to serve that one"
            )
        self.model = self._planning.model(manifest, like=self.model)
        return self.model

    def settle_memory(self, held: _Versions) -> None:
        """Call it after each load or drop, with the versions that are now held."""
        if self._planning.memory is not None:
            self.memory.settle(self, self._held_bytes(held))

    def _check_memory(self, model: Model, manifest: Manifest, held: _Versions) -> None:
        if (limit := self._planning.memory) is None:
            return
        used, needed = self._held_bytes(held), slot_bytes(model.plan, manifest)[self._slot]
        others = self.memory.try_claim(self, used + needed, limit)
        # A model that is alone was planned to fit, though a keyed table may have outgrown its plan.
        if others is not None and used + others:
            raise DoesNotFit(
                f"this shard holds {format_bytes(used + others)} and needs {format_bytes(needed)} "
                f"more, but --memory is {format_bytes(limit)}"
            )

    def _held_bytes(self, held: _Versions) -> int:
        """The rows with their maps and keys, and the spare rows that updates have filled."""
        return sum(
            slot_bytes(plan, copy.chain[0])[self._slot] + copy.overlay.spare_bytes
            for copy, plan in {each.copy: each.model.plan for each in held}.items()
        )

    def _first_model(self) -> tuple[Model, Manifest]:
        """Refuses, before the shard listens, a directory of which no version can be planned."""
        directory, wanted = self._directory, self._directory.wanted().version
        try:
            return self._planning.model(manifest := directory.manifest(wanted)), manifest
        except InvalidModel:
            schemas = set()
            for version in older_versions(directory, wanted):
                with suppress(InvalidModel):
                    if (manifest := directory.manifest(version.number)).schema not in schemas:
                        schemas.add(manifest.schema)
                        return self._planning.model(manifest), manifest
            raise


def slot_bytes(plan: Plan, manifest: Manifest) -> list[int]:
    """What a version takes on each slot. A keyed piece counts with its even share of the keys.

    For a row update, which does not say how many keys there are, that is the planned number.
    """
    sizes = [0] * plan.num_shards
    for piece in plan.pieces:
        table = manifest.schema.by_name[piece.table]
        count = table.num_embeddings if manifest.parent else manifest.row_count(table.name)
        sizes[piece.shard] += count * piece.rows // table.span * held_row_bytes(table)
    return sizes


def older_versions(directory: ModelDirectory, wanted: int) -> list[VersionId]:
    """Newest first, without compactions that hold older rows than their number suggests."""
    found = []
    for number in reversed(directory.versions()):
        with skip_unusable():
            if number < wanted and not (manifest := directory.manifest(number)).is_behind:
                found.append(VersionId(number, manifest.uid))
    return found


def _shared_links(first: list[Manifest], second: list[Manifest]) -> int:
    """How many versions two chains have in common, from their start."""
    pairs = zip(first, second, strict=False)
    return len(list(takewhile(lambda pair: pair[0].uid == pair[1].uid, pairs)))


def _updated(
    start: LoadedVersion, manifest: Manifest, contents: bytes, line: Line
) -> LoadedVersion:
    """The version that the overlay has just reached. It shares its rows with `start`."""
    model = replace(
        start.model, version=manifest.version, version_uid=manifest.uid, requires=manifest.requires
    )
    locator = start.locator.with_updates()
    start.copy.generations[manifest.uid] = locator.generation
    return replace(
        start,
        model=model,
        locator=locator,
        content_ids=contents,
        line=line,
        is_behind=manifest.is_behind,
    )


def _without_frames(error: Exception) -> Error:
    """A traceback would keep the rows of the failed load in memory."""
    if isinstance(error, Overloaded | MemoryError):
        return DoesNotFit(f"there is too little memory to load it ({error})")
    if isinstance(error, Error):
        return type(error)(*error.args)
    log.debug("a load failed", exc_info=error)
    return Error(f"{type(error).__name__}: {error}")
