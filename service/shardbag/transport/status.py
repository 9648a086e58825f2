"""The one mapping between errors, gRPC codes, HTTP statuses and metric labels."""

from typing import NamedTuple

from grpc import StatusCode

from shardbag.base import errors

# gRPC replaces error details of more than about 8 KB, once escaped, with an error of its own.
_MAX_MESSAGE_BYTES = 2000


class Status(NamedTuple):
    """One kind of failure, as gRPC, HTTP and the metrics' `outcome` label each name it."""

    grpc: StatusCode
    http: int
    outcome: str

    @property
    def number(self) -> int:
        return int(self.grpc.value[0])


_INTERNAL = Status(StatusCode.INTERNAL, 500, "internal")
_STATUSES: dict[type[errors.Error], Status] = {
    errors.InvalidRequest: Status(StatusCode.INVALID_ARGUMENT, 400, "invalid_request"),
    errors.NotFound: Status(StatusCode.NOT_FOUND, 404, "not_found"),
    errors.Overloaded: Status(StatusCode.RESOURCE_EXHAUSTED, 429, "overloaded"),
    errors.Unavailable: Status(StatusCode.UNAVAILABLE, 503, "unavailable"),
    errors.DeadlineExceeded: Status(StatusCode.DEADLINE_EXCEEDED, 504, "deadline_exceeded"),
    # A caller is refused before it is counted, so this counts only a shard refusing its router.
    errors.Unauthenticated: Status(StatusCode.UNAUTHENTICATED, 401, "internal"),
}
_EXPECTED = [status.outcome for status in _STATUSES.values() if status.outcome != "internal"]
OUTCOMES = ("ok", *_EXPECTED, "cancelled", "internal")


def status_of(error: BaseException) -> Status:
    found = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return next(found, _INTERNAL)


def outcome_of(error: BaseException) -> str:
    return status_of(error).outcome if isinstance(error, Exception) else "cancelled"


def message_of(error: BaseException) -> str:
    """What to tell the caller: valid UTF-8, and short enough for gRPC to carry."""
    text = str(error) if isinstance(error, errors.Error) else f"internal error: {error!r}"
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) > _MAX_MESSAGE_BYTES:
        encoded = encoded[:_MAX_MESSAGE_BYTES] + b"..."
    return encoded.decode(errors="ignore")  # The cut may have split a character.


def error_from(number: int, message: str) -> errors.Error:
    kinds = (kind for kind, status in _STATUSES.items() if status.number == number)
    return next(kinds, errors.Error)(message)
