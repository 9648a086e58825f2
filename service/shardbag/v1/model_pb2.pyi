from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ValueType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    VALUE_TYPE_FLOAT32: _ClassVar[ValueType]
    VALUE_TYPE_FLOAT16: _ClassVar[ValueType]

class VersionState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    VERSION_STATE_UNSPECIFIED: _ClassVar[VersionState]
    VERSION_STATE_LOADING: _ClassVar[VersionState]
    VERSION_STATE_READY: _ClassVar[VersionState]
    VERSION_STATE_FAILED: _ClassVar[VersionState]
VALUE_TYPE_FLOAT32: ValueType
VALUE_TYPE_FLOAT16: ValueType
VERSION_STATE_UNSPECIFIED: VersionState
VERSION_STATE_LOADING: VersionState
VERSION_STATE_READY: VersionState
VERSION_STATE_FAILED: VersionState

class Model(_message.Message):
    __slots__ = ("id", "name", "version", "version_uid", "requires", "tables", "outputs", "plan_id", "num_shards", "pieces", "line_uid")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_UID_FIELD_NUMBER: _ClassVar[int]
    REQUIRES_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    NUM_SHARDS_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    LINE_UID_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    version: int
    version_uid: str
    requires: _containers.RepeatedScalarFieldContainer[str]
    tables: _containers.RepeatedCompositeFieldContainer[Table]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    plan_id: str
    num_shards: int
    pieces: _containers.RepeatedCompositeFieldContainer[Piece]
    line_uid: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., version: _Optional[int] = ..., version_uid: _Optional[str] = ..., requires: _Optional[_Iterable[str]] = ..., tables: _Optional[_Iterable[_Union[Table, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., plan_id: _Optional[str] = ..., num_shards: _Optional[int] = ..., pieces: _Optional[_Iterable[_Union[Piece, _Mapping]]] = ..., line_uid: _Optional[str] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("name", "num_embeddings", "embedding_dim", "feature_names", "pooling", "is_weighted", "dtype", "sharding", "ids_per_bag", "ids", "position_weights", "traffic", "keyed")
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUM_EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_DIM_FIELD_NUMBER: _ClassVar[int]
    FEATURE_NAMES_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    IS_WEIGHTED_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHARDING_FIELD_NUMBER: _ClassVar[int]
    IDS_PER_BAG_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    POSITION_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    KEYED_FIELD_NUMBER: _ClassVar[int]
    name: str
    num_embeddings: int
    embedding_dim: int
    feature_names: _containers.RepeatedScalarFieldContainer[str]
    pooling: str
    is_weighted: bool
    dtype: str
    sharding: str
    ids_per_bag: float
    ids: str
    position_weights: _containers.RepeatedCompositeFieldContainer[PositionWeights]
    traffic: _containers.RepeatedCompositeFieldContainer[TrafficPoint]
    keyed: Keyed
    def __init__(self, name: _Optional[str] = ..., num_embeddings: _Optional[int] = ..., embedding_dim: _Optional[int] = ..., feature_names: _Optional[_Iterable[str]] = ..., pooling: _Optional[str] = ..., is_weighted: bool = ..., dtype: _Optional[str] = ..., sharding: _Optional[str] = ..., ids_per_bag: _Optional[float] = ..., ids: _Optional[str] = ..., position_weights: _Optional[_Iterable[_Union[PositionWeights, _Mapping]]] = ..., traffic: _Optional[_Iterable[_Union[TrafficPoint, _Mapping]]] = ..., keyed: _Optional[_Union[Keyed, _Mapping]] = ...) -> None: ...

class Keyed(_message.Message):
    __slots__ = ("key_type", "unknown", "default_rows", "input_hash_size", "is_size_stated")
    KEY_TYPE_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_ROWS_FIELD_NUMBER: _ClassVar[int]
    INPUT_HASH_SIZE_FIELD_NUMBER: _ClassVar[int]
    IS_SIZE_STATED_FIELD_NUMBER: _ClassVar[int]
    key_type: str
    unknown: str
    default_rows: _containers.RepeatedCompositeFieldContainer[DefaultRow]
    input_hash_size: int
    is_size_stated: bool
    def __init__(self, key_type: _Optional[str] = ..., unknown: _Optional[str] = ..., default_rows: _Optional[_Iterable[_Union[DefaultRow, _Mapping]]] = ..., input_hash_size: _Optional[int] = ..., is_size_stated: bool = ...) -> None: ...

class DefaultRow(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, values: _Optional[_Iterable[float]] = ...) -> None: ...

class PositionWeights(_message.Message):
    __slots__ = ("weights",)
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    weights: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, weights: _Optional[_Iterable[float]] = ...) -> None: ...

class TrafficPoint(_message.Message):
    __slots__ = ("row", "share")
    ROW_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    row: int
    share: float
    def __init__(self, row: _Optional[int] = ..., share: _Optional[float] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("name", "feature", "table", "dim")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FEATURE_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    name: str
    feature: str
    table: str
    dim: int
    def __init__(self, name: _Optional[str] = ..., feature: _Optional[str] = ..., table: _Optional[str] = ..., dim: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("table", "start", "stop", "shard")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    table: str
    start: int
    stop: int
    shard: int
    def __init__(self, table: _Optional[str] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ..., shard: _Optional[int] = ...) -> None: ...

class ShardStatus(_message.Message):
    __slots__ = ("instance", "model_id", "model_name", "slot", "num_shards", "advertised_address", "device", "kernel", "activation", "versions", "problem", "lines", "root", "models", "model_problem", "is_removed")
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    NUM_SHARDS_FIELD_NUMBER: _ClassVar[int]
    ADVERTISED_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    LINES_FIELD_NUMBER: _ClassVar[int]
    ROOT_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    MODEL_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    IS_REMOVED_FIELD_NUMBER: _ClassVar[int]
    instance: str
    model_id: str
    model_name: str
    slot: int
    num_shards: int
    advertised_address: str
    device: str
    kernel: str
    activation: Activation
    versions: _containers.RepeatedCompositeFieldContainer[HeldVersion]
    problem: str
    lines: _containers.RepeatedCompositeFieldContainer[Line]
    root: RootStatus
    models: _containers.RepeatedCompositeFieldContainer[ShardStatus]
    model_problem: str
    is_removed: bool
    def __init__(self, instance: _Optional[str] = ..., model_id: _Optional[str] = ..., model_name: _Optional[str] = ..., slot: _Optional[int] = ..., num_shards: _Optional[int] = ..., advertised_address: _Optional[str] = ..., device: _Optional[str] = ..., kernel: _Optional[str] = ..., activation: _Optional[_Union[Activation, _Mapping]] = ..., versions: _Optional[_Iterable[_Union[HeldVersion, _Mapping]]] = ..., problem: _Optional[str] = ..., lines: _Optional[_Iterable[_Union[Line, _Mapping]]] = ..., root: _Optional[_Union[RootStatus, _Mapping]] = ..., models: _Optional[_Iterable[_Union[ShardStatus, _Mapping]]] = ..., model_problem: _Optional[str] = ..., is_removed: bool = ...) -> None: ...

class RootStatus(_message.Message):
    __slots__ = ("default_model", "problem", "has_looked", "has_started")
    DEFAULT_MODEL_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    HAS_LOOKED_FIELD_NUMBER: _ClassVar[int]
    HAS_STARTED_FIELD_NUMBER: _ClassVar[int]
    default_model: str
    problem: str
    has_looked: bool
    has_started: bool
    def __init__(self, default_model: _Optional[str] = ..., problem: _Optional[str] = ..., has_looked: bool = ..., has_started: bool = ...) -> None: ...

class Line(_message.Message):
    __slots__ = ("uid", "runs", "is_kept", "newest")
    UID_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    IS_KEPT_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIELD_NUMBER: _ClassVar[int]
    uid: str
    runs: _containers.RepeatedScalarFieldContainer[int]
    is_kept: bool
    newest: int
    def __init__(self, uid: _Optional[str] = ..., runs: _Optional[_Iterable[int]] = ..., is_kept: bool = ..., newest: _Optional[int] = ...) -> None: ...

class Activation(_message.Message):
    __slots__ = ("epoch", "version", "is_pinned")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_PINNED_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    version: int
    is_pinned: bool
    def __init__(self, epoch: _Optional[int] = ..., version: _Optional[int] = ..., is_pinned: bool = ...) -> None: ...

class HeldVersion(_message.Message):
    __slots__ = ("version", "version_uid", "plan_id", "state", "problem", "table_bytes", "description_id", "is_withdrawn", "line_uid", "is_behind")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_UID_FIELD_NUMBER: _ClassVar[int]
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    TABLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_ID_FIELD_NUMBER: _ClassVar[int]
    IS_WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    LINE_UID_FIELD_NUMBER: _ClassVar[int]
    IS_BEHIND_FIELD_NUMBER: _ClassVar[int]
    version: int
    version_uid: str
    plan_id: str
    state: VersionState
    problem: str
    table_bytes: int
    description_id: str
    is_withdrawn: bool
    line_uid: str
    is_behind: bool
    def __init__(self, version: _Optional[int] = ..., version_uid: _Optional[str] = ..., plan_id: _Optional[str] = ..., state: _Optional[_Union[VersionState, str]] = ..., problem: _Optional[str] = ..., table_bytes: _Optional[int] = ..., description_id: _Optional[str] = ..., is_withdrawn: bool = ..., line_uid: _Optional[str] = ..., is_behind: bool = ...) -> None: ...
