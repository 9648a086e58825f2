from shardbag.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RowsWanted(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROWS_WANTED_ROWS: _ClassVar[RowsWanted]
    ROWS_WANTED_KEYS: _ClassVar[RowsWanted]
    ROWS_WANTED_COUNTS: _ClassVar[RowsWanted]
ROWS_WANTED_ROWS: RowsWanted
ROWS_WANTED_KEYS: RowsWanted
ROWS_WANTED_COUNTS: RowsWanted

class GetContentsRequest(_message.Message):
    __slots__ = ("version", "description_id", "model", "base")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    version: int
    description_id: str
    model: str
    base: int
    def __init__(self, version: _Optional[int] = ..., description_id: _Optional[str] = ..., model: _Optional[str] = ..., base: _Optional[int] = ...) -> None: ...

class Contents(_message.Message):
    __slots__ = ("content_ids", "version", "version_uid", "description_id", "model")
    CONTENT_IDS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_UID_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    content_ids: bytes
    version: int
    version_uid: str
    description_id: str
    model: _model_pb2.Model
    def __init__(self, content_ids: _Optional[bytes] = ..., version: _Optional[int] = ..., version_uid: _Optional[str] = ..., description_id: _Optional[str] = ..., model: _Optional[_Union[_model_pb2.Model, _Mapping]] = ...) -> None: ...

class RowsRequest(_message.Message):
    __slots__ = ("version_uid", "plan_id", "slot", "ranges", "wanted", "model")
    VERSION_UID_FIELD_NUMBER: _ClassVar[int]
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    version_uid: str
    plan_id: str
    slot: int
    ranges: _containers.RepeatedCompositeFieldContainer[RowRange]
    wanted: RowsWanted
    model: str
    def __init__(self, version_uid: _Optional[str] = ..., plan_id: _Optional[str] = ..., slot: _Optional[int] = ..., ranges: _Optional[_Iterable[_Union[RowRange, _Mapping]]] = ..., wanted: _Optional[_Union[RowsWanted, str]] = ..., model: _Optional[str] = ...) -> None: ...

class RowRange(_message.Message):
    __slots__ = ("piece", "start", "stop", "since_uid")
    PIECE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    SINCE_UID_FIELD_NUMBER: _ClassVar[int]
    piece: int
    start: int
    stop: int
    since_uid: str
    def __init__(self, piece: _Optional[int] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ..., since_uid: _Optional[str] = ...) -> None: ...

class RowsResponse(_message.Message):
    __slots__ = ("counts", "deleted")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    deleted: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, counts: _Optional[_Iterable[int]] = ..., deleted: _Optional[_Iterable[int]] = ...) -> None: ...
