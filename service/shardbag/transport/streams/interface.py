"""What a `Connection` needs of a streaming gRPC call, whichever library carries it."""

from typing import Literal, Protocol, get_args

from grpc import StatusCode

from shardbag.base.errors import Error

Transport = Literal["builtin", "grpcio"]
"""Our own HTTP/2 client, which costs less CPU, or grpcio's, which can use an HTTP proxy."""

WRONG_PORT_HINT = "(is it a gRPC port, and do both ends agree on TLS?)"


def as_transport(name: Transport) -> Transport:
    if name not in get_args(Transport):
        valid = " or ".join(map(repr, get_args(Transport)))
        raise Error(f"there is no transport {name!r}; choose {valid}")
    return name


class Reader(Protocol):
    """Hears a stream, on its event loop: whole messages in order, and then the end, once."""

    def message_received(self, message: memoryview) -> None:
        """The reader may keep the message and write to it. ValueError ends the call."""

    def became_writable(self) -> None: ...
    def call_ended(self, code: StatusCode, details: str) -> None: ...


class Stream(Protocol):
    """The caller's end of one streaming gRPC call, on a connection that nothing else shares.

    It never reconnects, and it raises nothing: every failure reaches its reader as `call_ended`.
    """

    headers: dict[str, str]
    """The response's. They are there before the first message is."""

    @property
    def is_writable(self) -> bool:
        """False until it has connected, and while the server is behind with its reading."""

    def start(self) -> None:
        """Begin to connect."""

    def write(self, message: bytes) -> None:
        """Only while it `is_writable`."""

    def close(self) -> None:
        """Drop the connection. Needed even after the call has ended, but not from the reader."""
