"""The one mapping between errors, gRPC codes, HTTP statuses and metric labels."""

from typing import NamedTuple

from grpc import StatusCode

from shardbag.base import errors

# gRPC replaces error details of more than about 8 KB, once escaped, with an error of its own.
_MAX_MESSAGE_BYTES = 2000


class Status(NamedTuple):
    grpc: StatusCode
    http: int

    @property
    def number(self) -> int:
        return int(self.grpc.value[0])


_INTERNAL = Status(StatusCode.INTERNAL, 500)
_STATUSES: dict[type[errors.Error], Status] = {
    errors.InvalidRequest: Status(StatusCode.INVALID_ARGUMENT, 400),
    errors.Unauthenticated: Status(StatusCode.UNAUTHENTICATED, 401),
    errors.NotFound: Status(StatusCode.NOT_FOUND, 404),
    errors.Overloaded: Status(StatusCode.RESOURCE_EXHAUSTED, 429),
    errors.Unavailable: Status(StatusCode.UNAVAILABLE, 503),
    errors.DeadlineExceeded: Status(StatusCode.DEADLINE_EXCEEDED, 504),
}
_OUTCOMES: dict[type[errors.Error], str] = {
    errors.InvalidRequest: "invalid_request",
    errors.NotFound: "not_found",
    errors.Overloaded: "overloaded",
    errors.Unavailable: "unavailable",
    errors.DeadlineExceeded: "deadline_exceeded",
}
OUTCOMES = ("ok", *_OUTCOMES.values(), "cancelled", "internal")


def status_of(error: BaseException) -> Status:
    return next(
        (status for kind, status in _STATUSES.items() if isinstance(error, kind)), _INTERNAL
    )


def outcome_of(error: BaseException) -> str:
    other = "internal" if isinstance(error, Exception) else "cancelled"
    return next((outcome for kind, outcome in _OUTCOMES.items() if isinstance(error, kind)), other)


def message_of(error: BaseException) -> str:
    text = str(error) if isinstance(error, errors.Error) else f"internal error: {error!r}"
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) > _MAX_MESSAGE_BYTES:
        encoded = encoded[:_MAX_MESSAGE_BYTES] + b"..."
    return encoded.decode(errors="ignore")


def error_from(number: int, message: str) -> errors.Error:
    kinds = (kind for kind, status in _STATUSES.items() if status.number == number)
    return next(kinds, errors.Error)(message)
