"""What one version holds, and where. docs/model-format.md describes the file."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from shardbag.base.errors import InvalidModel
from shardbag.base.names import first_repeated
from shardbag.base.signed_json import (
    FORMAT,
    decode_signed,
    field_of,
    invalid_field,
    items_of,
    lists_of,
    signed,
)
from shardbag.model.keyed import Keyed
from shardbag.model.keys import directory_bits
from shardbag.model.line import Line
from shardbag.model.model import UNDERSTOOD
from shardbag.model.schema import Schema, Table

MANIFEST = "manifest.json"
# The integer kernels read a little past the last row, which would crash at the end of a mapping.
SPARE_BYTES = 128
ID_BYTES = 8
# Where data files lie that were written before their version had a number.
DATA_FOLDER = "data"
# An entry of `requires` that concerns only those who read the file, so routers never see it.
_SHORT_UPDATES = "short_updates"

# Spelled out, so that a new field of Manifest or Table cannot change the format by accident.
_MANIFEST_FIELDS: dict[str, type | tuple[type, ...]] = {
    "format": int,
    "requires": list,
    "model_id": str,
    "name": str,
    "version": int,
    "uid": str,
    "parent": (str, type(None)),
    "parent_version": (int, type(None)),
    "is_behind": bool,
    "created": str,
}
_TABLE_FIELDS: dict[str, type | tuple[type, ...]] = {
    "name": str,
    "num_embeddings": int,
    "embedding_dim": int,
    "feature_names": list,
    "pooling": str,
    "is_weighted": bool,
    "dtype": str,
    "sharding": str,
    "ids_per_bag": (int, float),
    "ids": str,
    "position_weights": list,
    "traffic": list,
}
_KEYED_FIELDS: dict[str, type] = {
    "key_type": str,
    "unknown": str,
    "default_rows": list,
    "input_hash_size": int,
    "is_size_stated": bool,
}
# What a table may have in a data file: its name there and in the manifest, and DataFile's field.
PARTS = {
    "rows": "extents",
    "id_map": "id_maps",
    "row_ids": "row_ids",
    "keys": "keys",
    "key_directory": "key_directories",
    "deleted_keys": "deleted_keys",
}

# All manifests with the same tables share one schema, for as long as anything refers to it.
_schemas = WeakValueDictionary[bytes, Schema]()


class VersionId(NamedTuple):
    """Names one version. The number alone does not: deleting its folder frees it for another."""

    number: int
    uid: str
    """Empty if its manifest cannot be read."""


@dataclass(frozen=True, slots=True)
class Extent:
    """A run of bytes in the data file, and the CRC-32 of each block from its start on."""

    offset: int
    size: int
    crc32: tuple[int, ...]


@dataclass(frozen=True)
class DataFile:
    """The file that holds a version's rows. The mappings are keyed by table name."""

    name: str
    size: int
    block_bytes: int
    extents: Mapping[str, Extent]
    """The rows: all of every table, or in a row update the changed ones."""
    id_maps: Mapping[str, Extent] = field(default_factory=dict)
    row_ids: Mapping[str, Extent] = field(default_factory=dict)
    """Of the changed rows. In a keyed table, they are mixed keys."""
    in_data_folder: bool = False
    keys: Mapping[str, Extent] = field(default_factory=dict)
    key_directories: Mapping[str, Extent] = field(default_factory=dict)
    deleted_keys: Mapping[str, Extent] = field(default_factory=dict)

    @property
    def parts(self) -> dict[str, Mapping[str, Extent]]:
        """By their names in the manifest and in the file's header."""
        return {part: getattr(self, name) for part, name in PARTS.items()}


@dataclass(frozen=True)
class Manifest:
    """One immutable version. All versions of a model share `model_id` and `name`."""

    model_id: str
    name: str
    version: int
    uid: str
    created: str
    schema: Schema
    data: DataFile
    parent: str | None = None
    """The uid of the version whose rows this one builds on. A full version has none."""
    parent_version: int | None = None
    requires: tuple[str, ...] = ()
    is_behind: bool = False
    """Written by a compaction, and lacks row updates that were published meanwhile.

    Later versions may build on it, but it never counts as the newest.
    """
    format: int = FORMAT
    line: Line | None = None
    """With this version and all earlier ones in it. Release 0.1.0 recorded none."""
    short_updates: bool = False
    """Whether the row updates that follow it leave their unchanged tables out of the manifest."""
    tables_from: VersionId | None = None
    """For such a short update: the full version whose manifest has the tables."""

    @property
    def id(self) -> VersionId:
        return VersionId(self.version, self.uid)

    @property
    def data_path(self) -> str:
        """Relative to the model directory."""
        return f"{DATA_FOLDER if self.data.in_data_folder else self.version}/{self.data.name}"

    def row_count(self, table: str) -> int:
        """The rows of this table that are in the data file."""
        return self.data.extents[table].size // self.schema.by_name[table].row_bytes


def requirements(schema: Schema, *, is_update: bool = False) -> tuple[str, ...]:
    """What a release must understand to serve these tables. One that does not refuses them."""
    needs = {
        "sequences": any(table.pooling == "none" for table in schema.tables),
        "raw_ids": any(table.id_policy.mapped_by == "router" for table in schema.tables),
        "zch": any(table.id_policy.has_id_map for table in schema.tables),
        "position_weights": any(table.position_weights for table in schema.tables),
        "row_updates": is_update,
        "keyed": any(table.keyed for table in schema.tables),
    }
    return tuple(need for need, needed in needs.items() if needed)


def encode_manifest(manifest: Manifest) -> bytes:
    data = manifest.data
    fields = {name: getattr(manifest, name) for name in _MANIFEST_FIELDS}
    fields["data"] = {
        "file": data.name,
        "in_data_folder": data.in_data_folder,
        "size": data.size,
        "block_bytes": data.block_bytes,
    }
    if manifest.line:
        fields["line"] = encode_line(manifest.line)
    if manifest.short_updates:
        fields["short_updates"] = True
    parts = _extents_by_table(data)
    if source := manifest.tables_from:
        fields["requires"] = (*manifest.requires, _SHORT_UPDATES)
        fields["tables_from"] = {"version": source.number, "uid": source.uid}
        entries: list[dict[str, Any]] = [{"name": name} for name in parts]
    else:
        entries = list(map(_entry, manifest.schema.tables))
    for entry in entries:
        for part, extent in parts.get(entry["name"], {}).items():
            entry[part] = {"offset": extent.offset, "size": extent.size, "crc32": extent.crc32}
    return signed(fields | {"tables": entries})


def encode_line(line: Line) -> dict[str, Any]:
    return {"version": line.first, "uid": line.uid, "numbers": line.runs}


def decode_line(fields: Any) -> Line:
    runs = lists_of(fields, "numbers", int)
    numbers = [number for run in runs for number in run]
    if {len(run) for run in runs} != {2} or numbers[0] < 1 or numbers != sorted(numbers):
        raise InvalidModel("it is damaged: its line has no valid 'numbers'")
    return Line(field_of(fields, "uid", str), runs)


def _extents_by_table(data: DataFile) -> dict[str, dict[str, Extent]]:
    tables: dict[str, dict[str, Extent]] = {}
    for part, extents in data.parts.items():
        for name, extent in extents.items():
            tables.setdefault(name, {})[part] = extent
    return tables


def _entry(table: Table) -> dict[str, Any]:
    entry = {name: getattr(table, name) for name in _TABLE_FIELDS}
    # JSON does not take NumPy's numbers.
    entry["position_weights"] = [list(map(float, weights)) for weights in table.position_weights]
    entry["traffic"] = [[int(row), float(share)] for row, share in table.traffic]
    if table.keyed:
        entry["keyed"] = {name: getattr(table.keyed, name) for name in _KEYED_FIELDS}
    return entry


def _no_other_version(source: VersionId) -> Schema:
    raise InvalidModel(f"it is a short update, whose tables are in version {source.number}")


def decode_manifest(
    text: bytes, schema_of: Callable[[VersionId], Schema] = _no_other_version
) -> Manifest:
    """`schema_of` gives the tables of the full version that a short update names."""
    fields = decode_signed(text, UNDERSTOOD | {_SHORT_UPDATES})
    entries, requires = items_of(fields, "tables", dict), fields["requires"]
    if isinstance(fields.get("name"), str):  # It was a folder's name, which need not be UTF-8.
        fields["name"] = fields["name"].encode(errors="replace").decode()
    values = {name: field_of(fields, name, kind) for name, kind in _MANIFEST_FIELDS.items()}
    values["requires"] = tuple(need for need in requires if need != _SHORT_UPDATES)
    if "short_updates" in fields:
        values["short_updates"] = field_of(fields, "short_updates", bool)
    if values["parent"] is None:
        field_of(fields, "parent_version", type(None))
    elif not 0 < field_of(fields, "parent_version", int) < values["version"]:
        raise InvalidModel("its parent is not an earlier version")
    elif not values["parent"]:
        raise invalid_field("parent")
    source = _tables_from(fields) if _SHORT_UPDATES in requires else None
    schema = schema_of(source) if source else _shared_schema(entries)
    data = _data_file(field_of(fields, "data", dict), entries)
    line = decode_line(fields["line"]) if "line" in fields else None
    manifest = Manifest(schema=schema, data=data, line=line, tables_from=source, **values)
    _check_extents(manifest)
    return manifest


def _tables_from(fields: dict[str, Any]) -> VersionId:
    named = field_of(fields, "tables_from", dict)
    source = VersionId(field_of(named, "version", int), field_of(named, "uid", str))
    if not 0 < source.number <= (fields["parent_version"] or 0):
        raise InvalidModel("its tables are not those of a version that it builds on")
    return source


def _shared_schema(entries: tuple[dict[str, Any], ...]) -> Schema:
    known = (*_TABLE_FIELDS, "keyed")
    settings = [[(name, entry[name]) for name in known if name in entry] for entry in entries]
    try:
        key = hashlib.sha256(json.dumps(settings).encode()).digest()
    except RecursionError:
        raise invalid_field("tables") from None
    if (schema := _schemas.get(key)) is None:
        schema = _schemas[key] = Schema(tuple(map(_table, entries)))
    return schema


def _table(entry: dict[str, Any]) -> Table:
    values = {name: field_of(entry, name, kind) for name, kind in _TABLE_FIELDS.items()}
    values["feature_names"] = items_of(entry, "feature_names", str)
    for name in "position_weights", "traffic":
        values[name] = lists_of(entry, name, (int, float))
    if any(len(point) != 2 or not isinstance(point[0], int) for point in values["traffic"]):
        raise invalid_field("traffic")
    if "keyed" in entry:
        keyed = {name: field_of(entry["keyed"], name, kind) for name, kind in _KEYED_FIELDS.items()}
        keyed["default_rows"] = lists_of(entry["keyed"], "default_rows", (int, float))
        values["keyed"] = Keyed(**keyed)
    return Table(**values)


def _data_file(fields: dict[str, Any], entries: tuple[Any, ...]) -> DataFile:
    if twice := first_repeated(field_of(entry, "name", str) for entry in entries):
        raise InvalidModel(f"two tables are named {twice!r:.200}")

    def extents(part: str) -> dict[str, Extent]:
        return {entry["name"]: _extent(entry[part]) for entry in entries if part in entry}

    data = DataFile(
        field_of(fields, "file", str),
        field_of(fields, "size", int),
        field_of(fields, "block_bytes", int),
        in_data_folder=field_of(fields, "in_data_folder", bool),
        **{name: extents(part) for part, name in PARTS.items()},
    )
    if not re.fullmatch(r"\w[\w.-]*", data.name) or min(data.size, data.block_bytes) < 1:
        raise InvalidModel(
            f"its 'data' is not valid: file {data.name!r:.200}, of {data.size} bytes "
            f"in blocks of {data.block_bytes}"
        )
    return data


def _extent(fields: Any) -> Extent:
    offset, size = field_of(fields, "offset", int), field_of(fields, "size", int)
    return Extent(offset, size, items_of(fields, "crc32", int))


def _check_extents(manifest: Manifest) -> None:
    """A row update costs only as much as the tables that it changes."""
    tables, found = manifest.schema.by_name, _extents_by_table(manifest.data)
    for name in tables if manifest.parent is None else found:
        if name not in tables:
            raise InvalidModel(f"it changes table {name!r:.200}, which the model does not have")
        if not _fits(tables[name], found.get(name, {}), manifest):
            raise InvalidModel(f"the offset or checksums of table {name!r} do not fit it")


def _fits(table: Table, found: Mapping[str, Extent], manifest: Manifest) -> bool:
    data = manifest.data
    if manifest.parent is not None:
        sizes = _update_sizes(table, found)
    elif table.keyed:
        count = found["keys"].size // ID_BYTES if "keys" in found else 0
        sizes = {"rows": count * table.row_bytes, "keys": count * ID_BYTES}
        sizes["key_directory"] = (2 ** directory_bits(count) + 1) * ID_BYTES
    else:
        sizes = {"rows": table.nbytes}
        if table.id_policy.has_id_map:
            sizes["id_map"] = 2 * ID_BYTES * table.num_embeddings
    return sizes == {part: extent.size for part, extent in found.items()} and all(
        extent.size >= 0
        and 0 <= extent.offset <= data.size - SPARE_BYTES - extent.size
        and len(extent.crc32) == -(-extent.size // data.block_bytes)
        for extent in found.values()
    )


def _update_sizes(table: Table, found: Mapping[str, Extent]) -> dict[str, int]:
    if "row_ids" not in found:
        return {}
    count = found["row_ids"].size // ID_BYTES
    sizes = {"rows": count * table.row_bytes, "row_ids": count * ID_BYTES}
    if table.keyed and "deleted_keys" in found:
        sizes["deleted_keys"] = found["deleted_keys"].size // ID_BYTES * ID_BYTES
    return sizes
