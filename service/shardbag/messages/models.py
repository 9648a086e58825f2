"""A model's description, to and from its message."""

from dataclasses import asdict, fields
from typing import Any

from google.protobuf.message import Message

from shardbag.base.errors import InvalidModel
from shardbag.model.keyed import Keyed
from shardbag.model.model import UNDERSTOOD, Model
from shardbag.model.plan import Piece, Plan
from shardbag.model.schema import Schema, Table
from shardbag.v1 import model_pb2 as pb


def encode_model(model: Model) -> pb.Model:
    return pb.Model(
        id=model.id,
        name=model.name,
        version=model.version,
        version_uid=model.version_uid,
        requires=model.requires,
        line_uid=model.line_uid,
        tables=list(map(_encode_table, model.tables)),
        outputs=[
            pb.Output(name=o.name, feature=o.feature, table=o.table.name, dim=o.table.embedding_dim)
            for o in model.schema.outputs
        ],
        plan_id=model.plan.id,
        num_shards=model.plan.num_shards,
        pieces=[asdict(piece) for piece in model.pieces],
    )


def decode_model(message: pb.Model) -> Model:
    if unknown := sorted(set(message.requires) - UNDERSTOOD):
        raise InvalidModel(
            f"version {message.version} of model {message.name!r} requires {', '.join(unknown)}, "
            "which this release of shardbag does not know; upgrade it"
        )
    schema = Schema(tuple(map(_decode_table, message.tables)))
    pieces = [Piece(piece.table, piece.start, piece.stop, piece.shard) for piece in message.pieces]
    plan = Plan(message.num_shards, tuple(pieces))
    plan.check(schema)
    if plan.id != message.plan_id:
        raise InvalidModel(f"the pieces of plan {message.plan_id} do not match its id")
    identity = message.id, message.name, message.version, message.version_uid
    return Model(*identity, schema, plan, tuple(message.requires), message.line_uid)


def _encode_table(table: Table) -> pb.Table:
    settings = asdict(table)
    settings["position_weights"] = [{"weights": weights} for weights in table.position_weights]
    settings["traffic"] = [{"row": row, "share": share} for row, share in table.traffic]
    if table.keyed:
        settings["keyed"]["default_rows"] = [{"values": row} for row in table.keyed.default_rows]
    return pb.Table(**settings)


def _decode_table(message: pb.Table) -> Table:
    settings = {field.name: getattr(message, field.name) for field in fields(Table)}
    settings["feature_names"] = tuple(message.feature_names)
    settings["position_weights"] = tuple(tuple(each.weights) for each in message.position_weights)
    settings["traffic"] = tuple((point.row, point.share) for point in message.traffic)
    settings["keyed"] = _decode_keyed(message.keyed) if message.HasField("keyed") else None
    return Table(**settings)


def _decode_keyed(message: pb.Keyed) -> Keyed:
    settings = {field.name: getattr(message, field.name) for field in fields(Keyed)}
    settings["default_rows"] = tuple(tuple(row.values) for row in message.default_rows)
    return Keyed(**settings)


def as_json(message: Message) -> dict[str, Any]:
    """Every field under its own name. Protobuf's JSON would make strings of 64-bit numbers."""
    fields_by_name: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if isinstance(value, Message):
            value = as_json(value) if message.HasField(field.name) else None
        elif field.enum_type is not None:
            named = field.enum_type.values_by_number.get(value)
            value = named.name.rpartition("_")[2].lower() if named else value
        elif not isinstance(value, str | int | float):
            value = [as_json(item) if isinstance(item, Message) else item for item in value]
        fields_by_name[field.name] = value
    return fields_by_name
