from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Method(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    METHOD_UNSPECIFIED: _ClassVar[Method]
    METHOD_LOOKUP: _ClassVar[Method]
    METHOD_GET_MODEL: _ClassVar[Method]
    METHOD_GET_CLUSTER: _ClassVar[Method]
    METHOD_POOL: _ClassVar[Method]
    METHOD_STATUS: _ClassVar[Method]
    METHOD_DESCRIBE: _ClassVar[Method]
    METHOD_CONTENTS: _ClassVar[Method]
    METHOD_ROWS: _ClassVar[Method]
METHOD_UNSPECIFIED: Method
METHOD_LOOKUP: Method
METHOD_GET_MODEL: Method
METHOD_GET_CLUSTER: Method
METHOD_POOL: Method
METHOD_STATUS: Method
METHOD_DESCRIBE: Method
METHOD_CONTENTS: Method
METHOD_ROWS: Method

class CallFrame(_message.Message):
    __slots__ = ("calls", "cancel", "ping")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    cancel: _containers.RepeatedScalarFieldContainer[int]
    ping: bool
    def __init__(self, calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ..., cancel: _Optional[_Iterable[int]] = ..., ping: bool = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("id", "method", "request", "timeout_us", "request_ids", "traceparent", "tracestate", "wants_timings")
    ID_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_US_FIELD_NUMBER: _ClassVar[int]
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    WANTS_TIMINGS_FIELD_NUMBER: _ClassVar[int]
    id: int
    method: Method
    request: bytes
    timeout_us: int
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    traceparent: str
    tracestate: str
    wants_timings: bool
    def __init__(self, id: _Optional[int] = ..., method: _Optional[_Union[Method, str]] = ..., request: _Optional[bytes] = ..., timeout_us: _Optional[int] = ..., request_ids: _Optional[_Iterable[str]] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ..., wants_timings: bool = ...) -> None: ...

class ReplyFrame(_message.Message):
    __slots__ = ("payload", "replies", "hello", "draining", "changed", "timings")
    class TimingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Timings
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Timings, _Mapping]] = ...) -> None: ...
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    hello: Hello
    draining: bool
    changed: bool
    timings: _containers.MessageMap[int, Timings]
    def __init__(self, payload: _Optional[bytes] = ..., replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., draining: bool = ..., changed: bool = ..., timings: _Optional[_Mapping[int, Timings]] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("seconds", "stages", "calls", "shard", "address", "attempts", "is_answered")
    class StagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    IS_ANSWERED_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    stages: _containers.ScalarMap[str, float]
    calls: _containers.RepeatedCompositeFieldContainer[Timings]
    shard: int
    address: str
    attempts: int
    is_answered: bool
    def __init__(self, seconds: _Optional[float] = ..., stages: _Optional[_Mapping[str, float]] = ..., calls: _Optional[_Iterable[_Union[Timings, _Mapping]]] = ..., shard: _Optional[int] = ..., address: _Optional[str] = ..., attempts: _Optional[int] = ..., is_answered: bool = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("max_request_bytes", "serves_rows")
    MAX_REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    SERVES_ROWS_FIELD_NUMBER: _ClassVar[int]
    max_request_bytes: int
    serves_rows: bool
    def __init__(self, max_request_bytes: _Optional[int] = ..., serves_rows: bool = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("id", "code", "error", "response", "offset", "size", "total_size")
    ID_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SIZE_FIELD_NUMBER: _ClassVar[int]
    id: int
    code: int
    error: str
    response: bytes
    offset: int
    size: int
    total_size: int
    def __init__(self, id: _Optional[int] = ..., code: _Optional[int] = ..., error: _Optional[str] = ..., response: _Optional[bytes] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., total_size: _Optional[int] = ...) -> None: ...
