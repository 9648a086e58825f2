from shardbag.v1 import model_pb2 as _model_pb2
from shardbag.v1 import stream_pb2 as _stream_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BlockType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BLOCK_TYPE_POOLED: _ClassVar[BlockType]
    BLOCK_TYPE_SPARSE: _ClassVar[BlockType]
    BLOCK_TYPE_ROWS: _ClassVar[BlockType]
BLOCK_TYPE_POOLED: BlockType
BLOCK_TYPE_SPARSE: BlockType
BLOCK_TYPE_ROWS: BlockType

class PoolRequest(_message.Message):
    __slots__ = ("version_uid", "plan_id", "slot", "bags", "model")
    VERSION_UID_FIELD_NUMBER: _ClassVar[int]
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    version_uid: str
    plan_id: str
    slot: int
    bags: _containers.RepeatedCompositeFieldContainer[Bags]
    model: str
    def __init__(self, version_uid: _Optional[str] = ..., plan_id: _Optional[str] = ..., slot: _Optional[int] = ..., bags: _Optional[_Iterable[_Union[Bags, _Mapping]]] = ..., model: _Optional[str] = ...) -> None: ...

class Bags(_message.Message):
    __slots__ = ("pieces", "lengths", "ids", "weights", "block_type", "value_type", "raw_ids")
    PIECES_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TYPE_FIELD_NUMBER: _ClassVar[int]
    VALUE_TYPE_FIELD_NUMBER: _ClassVar[int]
    RAW_IDS_FIELD_NUMBER: _ClassVar[int]
    pieces: bytes
    lengths: bytes
    ids: bytes
    weights: bytes
    block_type: BlockType
    value_type: _model_pb2.ValueType
    raw_ids: bytes
    def __init__(self, pieces: _Optional[bytes] = ..., lengths: _Optional[bytes] = ..., ids: _Optional[bytes] = ..., weights: _Optional[bytes] = ..., block_type: _Optional[_Union[BlockType, str]] = ..., value_type: _Optional[_Union[_model_pb2.ValueType, str]] = ..., raw_ids: _Optional[bytes] = ...) -> None: ...

class PoolResponse(_message.Message):
    __slots__ = ("not_found",)
    NOT_FOUND_FIELD_NUMBER: _ClassVar[int]
    not_found: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, not_found: _Optional[_Iterable[bytes]] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ("leases", "caller", "model_id", "knows_roots", "models", "is_filtered", "only_models")
    LEASES_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    KNOWS_ROOTS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    IS_FILTERED_FIELD_NUMBER: _ClassVar[int]
    ONLY_MODELS_FIELD_NUMBER: _ClassVar[int]
    leases: _containers.RepeatedCompositeFieldContainer[Lease]
    caller: str
    model_id: str
    knows_roots: bool
    models: _containers.RepeatedCompositeFieldContainer[ModelLeases]
    is_filtered: bool
    only_models: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, leases: _Optional[_Iterable[_Union[Lease, _Mapping]]] = ..., caller: _Optional[str] = ..., model_id: _Optional[str] = ..., knows_roots: bool = ..., models: _Optional[_Iterable[_Union[ModelLeases, _Mapping]]] = ..., is_filtered: bool = ..., only_models: _Optional[_Iterable[str]] = ...) -> None: ...

class ModelLeases(_message.Message):
    __slots__ = ("name", "model_id", "leases")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    name: str
    model_id: str
    leases: _containers.RepeatedCompositeFieldContainer[Lease]
    def __init__(self, name: _Optional[str] = ..., model_id: _Optional[str] = ..., leases: _Optional[_Iterable[_Union[Lease, _Mapping]]] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("version", "version_uid", "duration_ms", "is_current", "is_urgent", "line_uid")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_UID_FIELD_NUMBER: _ClassVar[int]
    DURATION_MS_FIELD_NUMBER: _ClassVar[int]
    IS_CURRENT_FIELD_NUMBER: _ClassVar[int]
    IS_URGENT_FIELD_NUMBER: _ClassVar[int]
    LINE_UID_FIELD_NUMBER: _ClassVar[int]
    version: int
    version_uid: str
    duration_ms: int
    is_current: bool
    is_urgent: bool
    line_uid: str
    def __init__(self, version: _Optional[int] = ..., version_uid: _Optional[str] = ..., duration_ms: _Optional[int] = ..., is_current: bool = ..., is_urgent: bool = ..., line_uid: _Optional[str] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("version_uid", "plan_id", "model")
    VERSION_UID_FIELD_NUMBER: _ClassVar[int]
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    version_uid: str
    plan_id: str
    model: str
    def __init__(self, version_uid: _Optional[str] = ..., plan_id: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...
