"""A version as a shard holds it, and `load`, which makes one from a full version's file."""

import hashlib
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from shardbag.base.errors import Error, InvalidModel
from shardbag.model.cost import expected_lookups, expected_rows
from shardbag.model.line import Line
from shardbag.model.model import CONTENT_ID_BYTES, Model, split_content_ids
from shardbag.model.plan import Piece
from shardbag.model.schema import Sharding, Table
from shardbag.planner.plan_file import read_plan
from shardbag.planner.planner import make_plan
from shardbag.planner.sharing import rotated
from shardbag.store.activations import VersionId
from shardbag.store.directory import ModelDirectory, line_of_chain
from shardbag.store.manifest import Manifest
from shardbag.store.packing import pack_fallback_rows
from shardbag.store.rows import map_pieces
from shardbag_shards.kernels.interface import DeviceChoice, KernelChoice, Pooler, StoredPiece
from shardbag_shards.kernels.open import open_pooler
from shardbag_shards.kernels.spare_rows import DEFAULT_GPU_SHARE, SpareRows
from shardbag_shards.versions.keyed_piece import KeyedPiece
from shardbag_shards.versions.locator import RowLocator
from shardbag_shards.versions.overlay import Overlay

# Places are int32, and some must be left for updates.
_MOST_KEYS_IN_PIECE = 2**31 - 2**27


@dataclass(frozen=True)
class Planning:
    """What all shards of a cluster must agree on, to derive the same plan."""

    num_shards: int
    sharding: Sharding = "auto"
    memory: int | None = None
    plan_file: Path | None = None
    name: str | None = None
    """In a root: the name that the model is served under."""

    def model(self, manifest: Manifest, like: Model | None = None) -> Model:
        """`like` is a model that was planned earlier, whose plan serves if the tables are equal."""
        schema = manifest.schema
        if like is not None and like.schema == schema:
            schema, plan = like.schema, like.plan
        elif self.plan_file is None:
            plan = make_plan(schema, self.num_shards, sharding=self.sharding, memory=self.memory)
            plan = plan if self.name is None else rotated(plan, self.name)
        elif (plan := read_plan(self.plan_file, schema)).num_shards != self.num_shards:
            raise Error(
                f"{self.plan_file} is a plan for {plan.num_shards} shards, "
                f"but --shards is {self.num_shards}"
            )
        identity = manifest.model_id, self.name or manifest.name, manifest.version, manifest.uid
        return Model(*identity, schema, plan, manifest.requires)


@dataclass(frozen=True)
class Hardware:
    """Where one shard holds and pools its rows. Unlike Planning, it may differ between shards."""

    device: DeviceChoice = "auto"
    kernel: KernelChoice = "auto"
    gpu: int = 0
    threads: int | None = None
    gpu_spare_share: float = DEFAULT_GPU_SHARE
    gpu_memory: int | None = None


@dataclass(eq=False)
class CopyOfRows:
    """One copy of a full version's rows on a device, shared by the versions that update it."""

    overlay: Overlay
    chain: list[Manifest]
    """The full version, and the updates that the overlay's newest generation has."""
    layout: str
    """A hash of the tables and the plan."""
    generations: dict[str, int]
    """By uid: a generation of the overlay that had that version's rows."""
    number: int = field(default_factory=itertools.count().__next__)
    """Greater for a copy that was loaded later."""


@dataclass(frozen=True)
class LoadedVersion:
    """One slot's rows of one version: `locator` finds them, and `pooler` sums them.

    It always gives the same answers. Its rows stay for as long as anything refers to it, so a call
    that is under way outlives the dropping of its version.
    """

    model: Model
    pooler: Pooler
    locator: RowLocator
    load_seconds: float
    """The time taken to map and check the full version's rows."""
    copy: CopyOfRows
    content_ids: bytes
    """One for each table of the model, whichever slot holds it."""
    line: Line
    is_behind: bool

    @property
    def id(self) -> VersionId:
        return VersionId(self.model.version, self.model.version_uid)

    @property
    def table_rows(self) -> Counter[str]:
        """How many rows of each table this slot has in this version."""
        counts = Counter[str]()
        for piece, rows in zip(self.pooler.pieces, self.locator.row_counts, strict=True):
            counts[piece.table] += rows
        return counts

    @cached_property
    def description_id(self) -> str:
        """Equal for versions that describe the same model, so callers need not fetch it again."""
        return _digest(self.copy.layout, self.model.requires)


def load(
    directory: ModelDirectory,
    manifest: Manifest,
    model: Model,
    slot: int,
    hardware: Hardware,
    extra_rows: Sequence[int] = (),
) -> LoadedVersion:
    """Map and check a slot's pieces of a full version, and put them on their device."""
    pieces = model.plan.by_shard[slot]
    started = time.monotonic()
    mapped = map_pieces(directory, manifest, pieces)
    seconds = time.monotonic() - started
    tables = [model.schema.by_name[piece.table] for piece in pieces]
    stored = list(map(_stored_piece, tables, pieces, mapped.offsets, mapped.row_counts))
    needed = map(_rows_for_keys, tables, pieces, mapped.row_counts)
    extra_rows = [sum(each) for each in itertools.zip_longest(needed, extra_rows, fillvalue=0)]
    pooler = open_pooler(
        mapped.buffer,
        stored,
        device=hardware.device,
        kernel=hardware.kernel,
        gpu=hardware.gpu,
        spare_rows=SpareRows(hardware.gpu_spare_share, extra_rows),
        gpu_memory=hardware.gpu_memory,
    )
    layout = _digest(model.id, model.name, model.tables, model.plan.id)
    copy = CopyOfRows(Overlay(pooler), [manifest], layout, {manifest.uid: 0})
    keyed = {}
    for at, index in mapped.key_indexes.items():
        settings = tables[at].keyed
        assert settings
        first_fallback = copy.overlay.set_aside(at, pack_fallback_rows(tables[at]))
        keyed[at] = KeyedPiece(pieces[at], settings, index, first_fallback)
    locator = RowLocator(copy.overlay, mapped.id_maps, keyed)
    contents, line = content_ids([manifest]), line_of_chain([manifest])
    return LoadedVersion(model, pooler, locator, seconds, copy, contents, line, manifest.is_behind)


def _stored_piece(table: Table, piece: Piece, offset: int, rows: int) -> StoredPiece:
    if table.keyed and rows > _MOST_KEYS_IN_PIECE:
        raise InvalidModel(
            f"a piece of table {table.name!r} has {rows:,} keys, and the most is "
            f"{_MOST_KEYS_IN_PIECE:,}; use more shards, or import it with a larger expected_keys"
        )
    form = table.embedding_dim, table.dtype
    is_keyed, lookups = table.keyed is not None, expected_lookups(table, piece)
    return StoredPiece(table.name, offset, rows, *form, is_keyed=is_keyed, lookups=lookups)


def _rows_for_keys(table: Table, piece: Piece, rows: int) -> int:
    """Spare rows for what unknown keys get, and for the keys that the owner still expects."""
    if not table.keyed:
        return 0
    expected = expected_rows(table, piece) if table.keyed.is_size_stated else 0
    return (len(table.keyed.default_rows) or 1) + max(expected - rows, 0)


def content_ids(chain: Sequence[Manifest], earlier: bytes = b"") -> bytes:
    """A table's id comes from the last version that wrote to it, so an update keeps the others'.

    `earlier` are the ids of the version before `chain`, if that is not a whole chain.
    """
    ids = dict(zip(chain[0].schema.by_name, split_content_ids(earlier), strict=False))
    writers = {table: link.uid for link in chain for table in link.data.extents}
    for table, uid in writers.items():
        ids[table] = hashlib.sha256(f"{uid}/{table}".encode()).digest()[:CONTENT_ID_BYTES]
    return b"".join([ids[table] for table in chain[0].schema.by_name])


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
