"""What a `Connection` needs of a streaming gRPC call, whichever library carries it."""

from typing import Literal, Protocol, get_args

from grpc import StatusCode

from shardbag.base.errors import Error
from shardbag.transport.security import Tls

Transport = Literal["builtin", "grpcio"]
"""Our own HTTP/2 client, which costs less CPU, or grpcio's, which can use an HTTP proxy."""

WRONG_PORT_HINT = "(is it a gRPC port, do both ends agree on TLS, and is it at --max-connections?)"
HTTP_ANSWER = "it answered with HTTP status"
"""Starts the details of a call that a proxy, and no gRPC server, has answered."""
AFTER_HANDSHAKE = "it hung up after the TLS handshake"
"""Starts the details of a call whose server seems to have refused the caller's certificate."""


def certificate_hint(tls: Tls) -> str:
    """Under TLS 1.3 the handshake ends before the server judges it, and gRPC sends no alert."""
    if tls.cert is None:
        return (
            f"{AFTER_HANDSHAKE}, as a server does that needs a client certificate; "
            "give one with Tls(cert=..., key=...), or with --tls-cert and --tls-key"
        )
    return (
        f"{AFTER_HANDSHAKE}, as a server does that refuses the client certificate {tls.cert}; "
        "check that it has not expired, and is from a CA in the server's --tls-ca"
    )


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
    def going_away(self) -> None:
        """A graceful GOAWAY has come. The call runs on, but the server may soon close it."""

    def call_ended(self, code: StatusCode, details: str) -> None: ...


class Stream(Protocol):
    """The caller's end of one streaming gRPC call, on a connection that nothing else shares.

    It never reconnects, and it raises nothing: every failure reaches its reader as `call_ended`.
    """

    headers: dict[str, str]
    """The response's. They are there before the first message is."""

    sees_bytes: bool
    """Whether `has_moved` can ever be true."""

    def has_moved(self) -> bool:
        """Whether part of a message has crossed, in either direction, since this was last asked."""

    @property
    def is_writable(self) -> bool:
        """False until it has connected, and while the server is behind with its reading."""

    def start(self) -> None:
        """Begin to connect."""

    def write(self, message: bytes) -> None:
        """Only while it `is_writable`."""

    def close(self) -> None:
        """Drop the connection. Needed even after the call has ended, but not from the reader."""
