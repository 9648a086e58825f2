from shardbag.v1 import model_pb2 as _model_pb2
from shardbag.v1 import stream_pb2 as _stream_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class IdType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ID_TYPE_INT64: _ClassVar[IdType]
    ID_TYPE_INT32: _ClassVar[IdType]
ID_TYPE_INT64: IdType
ID_TYPE_INT32: IdType

class KeyedJaggedTensor(_message.Message):
    __slots__ = ("keys", "lengths", "values", "weights", "batch_size_per_key", "id_type")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_PER_KEY_FIELD_NUMBER: _ClassVar[int]
    ID_TYPE_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[str]
    lengths: bytes
    values: bytes
    weights: bytes
    batch_size_per_key: _containers.RepeatedScalarFieldContainer[int]
    id_type: IdType
    def __init__(self, keys: _Optional[_Iterable[str]] = ..., lengths: _Optional[bytes] = ..., values: _Optional[bytes] = ..., weights: _Optional[bytes] = ..., batch_size_per_key: _Optional[_Iterable[int]] = ..., id_type: _Optional[_Union[IdType, str]] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("batch_size", "features", "model", "version", "tables", "value_type", "allow_partial", "accepts_blocks", "copies", "string_features", "integer_features", "unknown_in_copies", "base", "timings")
    class UnknownInCopiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    VALUE_TYPE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_PARTIAL_FIELD_NUMBER: _ClassVar[int]
    ACCEPTS_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    STRING_FEATURES_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FEATURES_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_IN_COPIES_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    batch_size: int
    features: _containers.RepeatedCompositeFieldContainer[KeyedJaggedTensor]
    model: str
    version: int
    tables: TableNames
    value_type: _model_pb2.ValueType
    allow_partial: bool
    accepts_blocks: bool
    copies: bytes
    string_features: _containers.RepeatedScalarFieldContainer[str]
    integer_features: _containers.RepeatedScalarFieldContainer[str]
    unknown_in_copies: _containers.ScalarMap[str, int]
    base: int
    timings: bool
    def __init__(self, batch_size: _Optional[int] = ..., features: _Optional[_Iterable[_Union[KeyedJaggedTensor, _Mapping]]] = ..., model: _Optional[str] = ..., version: _Optional[int] = ..., tables: _Optional[_Union[TableNames, _Mapping]] = ..., value_type: _Optional[_Union[_model_pb2.ValueType, str]] = ..., allow_partial: bool = ..., accepts_blocks: bool = ..., copies: _Optional[bytes] = ..., string_features: _Optional[_Iterable[str]] = ..., integer_features: _Optional[_Iterable[str]] = ..., unknown_in_copies: _Optional[_Mapping[str, int]] = ..., base: _Optional[int] = ..., timings: bool = ...) -> None: ...

class TableNames(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("keys", "dims", "batch_size", "version", "values", "value_type", "missing", "groups", "sequences", "version_uid", "copies_used", "unknown", "has_checked_strings", "base", "line_uid", "timings")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    VALUE_TYPE_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    VERSION_UID_FIELD_NUMBER: _ClassVar[int]
    COPIES_USED_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    HAS_CHECKED_STRINGS_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    LINE_UID_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[str]
    dims: _containers.RepeatedScalarFieldContainer[int]
    batch_size: int
    version: int
    values: bytes
    value_type: _model_pb2.ValueType
    missing: _containers.RepeatedScalarFieldContainer[str]
    groups: _containers.RepeatedCompositeFieldContainer[OutputGroup]
    sequences: _containers.RepeatedCompositeFieldContainer[SequenceOutput]
    version_uid: str
    copies_used: bytes
    unknown: _containers.RepeatedCompositeFieldContainer[UnknownKeys]
    has_checked_strings: bool
    base: int
    line_uid: str
    timings: _stream_pb2.Timings
    def __init__(self, keys: _Optional[_Iterable[str]] = ..., dims: _Optional[_Iterable[int]] = ..., batch_size: _Optional[int] = ..., version: _Optional[int] = ..., values: _Optional[bytes] = ..., value_type: _Optional[_Union[_model_pb2.ValueType, str]] = ..., missing: _Optional[_Iterable[str]] = ..., groups: _Optional[_Iterable[_Union[OutputGroup, _Mapping]]] = ..., sequences: _Optional[_Iterable[_Union[SequenceOutput, _Mapping]]] = ..., version_uid: _Optional[str] = ..., copies_used: _Optional[bytes] = ..., unknown: _Optional[_Iterable[_Union[UnknownKeys, _Mapping]]] = ..., has_checked_strings: bool = ..., base: _Optional[int] = ..., line_uid: _Optional[str] = ..., timings: _Optional[_Union[_stream_pb2.Timings, _Mapping]] = ...) -> None: ...

class UnknownKeys(_message.Message):
    __slots__ = ("output", "count", "in_each_bag")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    IN_EACH_BAG_FIELD_NUMBER: _ClassVar[int]
    output: str
    count: int
    in_each_bag: bytes
    def __init__(self, output: _Optional[str] = ..., count: _Optional[int] = ..., in_each_bag: _Optional[bytes] = ...) -> None: ...

class OutputGroup(_message.Message):
    __slots__ = ("batch_size", "outputs", "features", "stored_dtype")
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    STORED_DTYPE_FIELD_NUMBER: _ClassVar[int]
    batch_size: int
    outputs: _containers.RepeatedScalarFieldContainer[int]
    features: _containers.RepeatedScalarFieldContainer[str]
    stored_dtype: str
    def __init__(self, batch_size: _Optional[int] = ..., outputs: _Optional[_Iterable[int]] = ..., features: _Optional[_Iterable[str]] = ..., stored_dtype: _Optional[str] = ...) -> None: ...

class SequenceOutput(_message.Message):
    __slots__ = ("name", "dim", "lengths", "values", "stored_dtype")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    STORED_DTYPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dim: int
    lengths: bytes
    values: bytes
    stored_dtype: str
    def __init__(self, name: _Optional[str] = ..., dim: _Optional[int] = ..., lengths: _Optional[bytes] = ..., values: _Optional[bytes] = ..., stored_dtype: _Optional[str] = ...) -> None: ...

class GetModelRequest(_message.Message):
    __slots__ = ("model", "version", "base")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    base: int
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., base: _Optional[int] = ...) -> None: ...

class GetClusterRequest(_message.Message):
    __slots__ = ("model", "is_brief")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    IS_BRIEF_FIELD_NUMBER: _ClassVar[int]
    model: str
    is_brief: bool
    def __init__(self, model: _Optional[str] = ..., is_brief: bool = ...) -> None: ...

class Cluster(_message.Message):
    __slots__ = ("version_uid", "plan_id", "version", "model_name", "num_shards", "problem", "replicas", "limits", "native", "is_root", "default_model", "models")
    VERSION_UID_FIELD_NUMBER: _ClassVar[int]
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    NUM_SHARDS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    NATIVE_FIELD_NUMBER: _ClassVar[int]
    IS_ROOT_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_MODEL_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    version_uid: str
    plan_id: str
    version: int
    model_name: str
    num_shards: int
    problem: str
    replicas: _containers.RepeatedCompositeFieldContainer[Replica]
    limits: Limits
    native: str
    is_root: bool
    default_model: str
    models: _containers.RepeatedCompositeFieldContainer[ModelSummary]
    def __init__(self, version_uid: _Optional[str] = ..., plan_id: _Optional[str] = ..., version: _Optional[int] = ..., model_name: _Optional[str] = ..., num_shards: _Optional[int] = ..., problem: _Optional[str] = ..., replicas: _Optional[_Iterable[_Union[Replica, _Mapping]]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., native: _Optional[str] = ..., is_root: bool = ..., default_model: _Optional[str] = ..., models: _Optional[_Iterable[_Union[ModelSummary, _Mapping]]] = ...) -> None: ...

class ModelSummary(_message.Message):
    __slots__ = ("name", "version", "problem")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    problem: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., problem: _Optional[str] = ...) -> None: ...

class Replica(_message.Message):
    __slots__ = ("address", "server_name", "state", "problem", "status", "last_seen")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SERVER_NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    LAST_SEEN_FIELD_NUMBER: _ClassVar[int]
    address: str
    server_name: str
    state: str
    problem: str
    status: _model_pb2.ShardStatus
    last_seen: LastSeen
    def __init__(self, address: _Optional[str] = ..., server_name: _Optional[str] = ..., state: _Optional[str] = ..., problem: _Optional[str] = ..., status: _Optional[_Union[_model_pb2.ShardStatus, _Mapping]] = ..., last_seen: _Optional[_Union[LastSeen, _Mapping]] = ...) -> None: ...

class LastSeen(_message.Message):
    __slots__ = ("slot", "num_shards")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    NUM_SHARDS_FIELD_NUMBER: _ClassVar[int]
    slot: int
    num_shards: int
    def __init__(self, slot: _Optional[int] = ..., num_shards: _Optional[int] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_request_bytes", "max_reply_bytes", "max_batch_size", "max_keys", "max_ids")
    MAX_REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_KEYS_FIELD_NUMBER: _ClassVar[int]
    MAX_IDS_FIELD_NUMBER: _ClassVar[int]
    max_request_bytes: int
    max_reply_bytes: int
    max_batch_size: int
    max_keys: int
    max_ids: int
    def __init__(self, max_request_bytes: _Optional[int] = ..., max_reply_bytes: _Optional[int] = ..., max_batch_size: _Optional[int] = ..., max_keys: _Optional[int] = ..., max_ids: _Optional[int] = ...) -> None: ...
