"""What one version holds, and where. docs/model-format.md describes the file."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardbag.core.errors import InvalidModel
from shardbag.core.schema import Schema, Table

FORMAT = 1
# The entries of `requires` that this release understands.
UNDERSTOOD: frozenset[str] = frozenset()
# The integer kernels read a little past the last row, which would crash at the end of a mapping.
SPARE_BYTES = 128

# Spelled out, so that a new field of Table cannot change the permanent format by accident.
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
}


@dataclass(frozen=True)
class Extent:
    """Where a table starts in the data file, and the CRC-32 of each block from there on."""

    offset: int
    crc32: tuple[int, ...]


@dataclass(frozen=True)
class DataFile:
    """The file that holds a version's rows. `extents` is keyed by table name."""

    name: str
    size: int
    block_bytes: int
    extents: Mapping[str, Extent]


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
    requires: tuple[str, ...] = ()
    format: int = FORMAT


def encode_manifest(manifest: Manifest) -> bytes:
    data = manifest.data
    fields = {
        "format": manifest.format,
        "requires": manifest.requires,
        "model_id": manifest.model_id,
        "name": manifest.name,
        "version": manifest.version,
        "uid": manifest.uid,
        "parent": manifest.parent,
        "created": manifest.created,
        "data": {"file": data.name, "size": data.size, "block_bytes": data.block_bytes},
        "tables": [
            {field: getattr(table, field) for field in _TABLE_FIELDS}
            | {"offset": data.extents[table.name].offset, "crc32": data.extents[table.name].crc32}
            for table in manifest.schema.tables
        ],
    }
    return json.dumps(fields | {"checksum": checksum(fields)}, indent=1).encode() + b"\n"


def checksum(fields: Mapping[str, Any]) -> str:
    """Covers the content, unknown fields included, but not spacing or the order of keys."""
    content = {key: value for key, value in fields.items() if key != "checksum"}
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def decode_manifest(text: bytes) -> Manifest:
    """Refuse what is damaged or not understood. The caller adds the file's name to the error."""
    try:
        fields = json.loads(text)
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
    entries = _items(fields, "tables", dict)
    schema = Schema(tuple(_table(entry) for entry in entries))
    return Manifest(
        model_id=_field(fields, "model_id", str),
        name=_field(fields, "name", str),
        version=_field(fields, "version", int),
        uid=_field(fields, "uid", str),
        created=_field(fields, "created", str),
        schema=schema,
        data=_data_file(_field(fields, "data", dict), entries, schema),
        parent=_field(fields, "parent", (str, type(None))),
        requires=_items(fields, "requires", str),
    )


def _table(entry: dict[str, Any]) -> Table:
    values = {field: _field(entry, field, kind) for field, kind in _TABLE_FIELDS.items()}
    values["feature_names"] = _items(entry, "feature_names", str)
    return Table(**values)


def _data_file(fields: dict[str, Any], entries: tuple[Any, ...], schema: Schema) -> DataFile:
    extents = {
        entry["name"]: Extent(_field(entry, "offset", int), _items(entry, "crc32", int))
        for entry in entries
    }
    data = DataFile(
        _field(fields, "file", str),
        _field(fields, "size", int),
        _field(fields, "block_bytes", int),
        extents,
    )
    if not re.fullmatch(r"\w[\w.-]*", data.name) or min(data.size, data.block_bytes) < 1:
        raise InvalidModel(f"its 'data' is not valid: {fields}")
    for table in schema.tables:
        extent = extents[table.name]
        inside = 0 <= extent.offset <= data.size - SPARE_BYTES - table.nbytes
        if not inside or len(extent.crc32) != -(-table.nbytes // data.block_bytes):
            raise InvalidModel(f"the offset or checksums of table {table.name!r} do not fit it")
    return data


def _field(fields: Any, key: str, kind: type | tuple[type, ...]) -> Any:
    if not isinstance(fields, dict) or key not in fields or not isinstance(fields[key], kind):
        raise InvalidModel(f"it is damaged, or no shardbag manifest: it has no valid {key!r}")
    return fields[key]


def _items(fields: Any, key: str, kind: type) -> tuple[Any, ...]:
    return tuple(_field({key: item}, key, kind) for item in _field(fields, key, list))
