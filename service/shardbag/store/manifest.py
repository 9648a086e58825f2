"""What one version holds, and where. docs/model-format.md describes the file."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any

from shardbag.base.errors import InvalidModel
from shardbag.model.keyed import Keyed
from shardbag.model.keys import directory_bits
from shardbag.model.line import Line
from shardbag.model.model import UNDERSTOOD
from shardbag.model.schema import Schema, Table

FORMAT = 1
MANIFEST = "manifest.json"
# The integer kernels read a little past the last row, which would crash at the end of a mapping.
SPARE_BYTES = 128
ID_BYTES = 8
# Where data files lie that were written before their version had a number.
DATA_FOLDER = "data"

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


@dataclass(frozen=True)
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
    return signed(fields | {"tables": [_entry(table, data) for table in manifest.schema.tables]})


def encode_line(line: Line) -> dict[str, Any]:
    return {"version": line.first, "uid": line.uid, "numbers": line.runs}


def decode_line(fields: Any) -> Line:
    runs = tuple(
        _items({"numbers": run}, "numbers", int) for run in _items(fields, "numbers", list)
    )
    if not runs or any(len(run) != 2 for run in runs):
        raise InvalidModel("it is damaged: its line has no valid 'numbers'")
    return Line(_field(fields, "uid", str), runs)


def _entry(table: Table, data: DataFile) -> dict[str, Any]:
    entry = {name: getattr(table, name) for name in _TABLE_FIELDS}
    # JSON does not take NumPy's numbers.
    entry["position_weights"] = [list(map(float, weights)) for weights in table.position_weights]
    entry["traffic"] = [[int(row), float(share)] for row, share in table.traffic]
    if table.keyed:
        entry["keyed"] = {name: getattr(table.keyed, name) for name in _KEYED_FIELDS}
    for part, extents in data.parts.items():
        if table.name in extents:
            entry[part] = asdict(extents[table.name])
    return entry


def signed(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields | {"checksum": checksum(fields)}, indent=1).encode() + b"\n"


def checksum(fields: Mapping[str, Any]) -> str:
    """Covers the content, unknown fields included, but not spacing or the order of keys."""
    content = {key: value for key, value in fields.items() if key != "checksum"}
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def decode_signed(text: bytes) -> dict[str, Any]:
    """Refuse what is damaged or not understood. The caller adds the file's name to the error."""
    try:
        fields: dict[str, Any] = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidModel(f"it is damaged: not valid JSON ({error})") from None
    # Before the checksum, which a later format may compute in another way.
    if (found := _field(fields, "format", int)) != FORMAT:
        raise InvalidModel(
            f"it has format {found}, and this release reads format {FORMAT}; upgrade shardbag"
        )
    if unknown := [need for need in _items(fields, "requires", str) if need not in UNDERSTOOD]:
        raise InvalidModel(
            f"it requires {', '.join(map(repr, unknown))}, which this release does not know; "
            "upgrade shardbag"
        )
    if fields.get("checksum") != checksum(fields):
        raise InvalidModel("it is damaged or was edited: its checksum does not match its content")
    return fields


@lru_cache(maxsize=8)  # A shard reads the same few again and again.
def decode_manifest(text: bytes) -> Manifest:
    fields = decode_signed(text)
    entries = _items(fields, "tables", dict)
    schema = Schema(tuple(_table(entry) for entry in entries))
    values = {name: _field(fields, name, kind) for name, kind in _MANIFEST_FIELDS.items()}
    values["requires"] = tuple(values["requires"])
    data = _data_file(_field(fields, "data", dict), entries)
    line = decode_line(fields["line"]) if "line" in fields else None
    manifest = Manifest(schema=schema, data=data, line=line, **values)
    if manifest.parent is None:
        _field(fields, "parent_version", type(None))
    elif not 0 < _field(fields, "parent_version", int) < manifest.version:
        raise InvalidModel("its parent is not an earlier version")
    for table in schema.tables:
        if not _fits(table, manifest):
            raise InvalidModel(f"the offset or checksums of table {table.name!r} do not fit it")
    return manifest


def _table(entry: dict[str, Any]) -> Table:
    values = {name: _field(entry, name, kind) for name, kind in _TABLE_FIELDS.items()}
    values["feature_names"] = _items(entry, "feature_names", str)
    for name in "position_weights", "traffic":
        values[name] = _number_lists(entry, name)
    if "keyed" in entry:
        keyed = {name: _field(entry["keyed"], name, kind) for name, kind in _KEYED_FIELDS.items()}
        keyed["default_rows"] = _number_lists(entry["keyed"], "default_rows")
        values["keyed"] = Keyed(**keyed)
    return Table(**values)


def _number_lists(fields: Any, key: str) -> tuple[tuple[Any, ...], ...]:
    return tuple(_items({key: numbers}, key, (int, float)) for numbers in _items(fields, key, list))


def _data_file(fields: dict[str, Any], entries: tuple[Any, ...]) -> DataFile:
    def extents(part: str) -> dict[str, Extent]:
        return {entry["name"]: _extent(entry[part]) for entry in entries if part in entry}

    data = DataFile(
        _field(fields, "file", str),
        _field(fields, "size", int),
        _field(fields, "block_bytes", int),
        in_data_folder=_field(fields, "in_data_folder", bool),
        **{name: extents(part) for part, name in PARTS.items()},
    )
    if not re.fullmatch(r"\w[\w.-]*", data.name) or min(data.size, data.block_bytes) < 1:
        raise InvalidModel(f"its 'data' is not valid: {fields}")
    return data


def _extent(fields: Any) -> Extent:
    offset, size = _field(fields, "offset", int), _field(fields, "size", int)
    return Extent(offset, size, _items(fields, "crc32", int))


def _fits(table: Table, manifest: Manifest) -> bool:
    data = manifest.data
    found = {part: held[table.name] for part, held in data.parts.items() if table.name in held}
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
        0 <= extent.offset <= data.size - SPARE_BYTES - extent.size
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


# Not pydantic, which every command would then import: that measured 15% on top of a command's
# start-up (0.1 s), to save about 1 ms on a manifest of 26 tables.
def _field(fields: Any, key: str, kind: type | tuple[type, ...]) -> Any:
    if not isinstance(fields, dict) or key not in fields or not isinstance(fields[key], kind):
        raise InvalidModel(f"it is damaged, or no shardbag manifest: it has no valid {key!r}")
    return fields[key]


def _items(fields: Any, key: str, kind: type | tuple[type, ...]) -> tuple[Any, ...]:
    return tuple(_field({key: item}, key, kind) for item in _field(fields, key, list))
