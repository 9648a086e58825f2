"""Options of `serve`, `shard` and `router`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from shardbag.base.errors import Error
from shardbag.base.sizes import parse_bytes
from shardbag.cli.options.client import SECURITY, TokenFile, option
from shardbag.process.logs import LogFormat, LogLevel
from shardbag.process.settings import Settings
from shardbag.request.request import Limits
from shardbag.transport.security import Security, Tls, read_token

_LIMITS, _OPERATION = "Limits", "Operation"
_PORT: dict[str, Any] = {"min": 0, "max": 65_535}

Port = Annotated[int, option("port", "The gRPC port; 0 takes a free one.", **_PORT)]
HttpPort = Annotated[int, option("http-port", "The HTTP port; 0 takes a free one.", **_PORT)]


def _size(name: str, text: str, most: int = 2**62) -> Any:
    return option(name, text, _LIMITS, parser=size_parser(1, most), metavar="SIZE")


def size_parser(least: int, most: int = 2**62) -> Callable[[str], int]:
    def parse(given: str) -> int:
        try:
            size = parse_bytes(str(given))
        except (ValueError, OverflowError) as error:
            raise typer.BadParameter(str(error)) from None
        if not least <= size <= most:
            raise typer.BadParameter(f"it must be from {least} to {most} bytes")
        return size

    return parse


LocalBytes = Annotated[
    int | None,
    option(
        "local-bytes",
        "Room for the router's copies of small tables; 0 turns them off. "
        "By default 32MiB or a tenth of the model, whichever is less.",
        _LIMITS,
        parser=size_parser(0),
        metavar="SIZE",
    ),
]


def _count(name: str, text: str) -> Any:
    return option(name, text, _LIMITS, min=1, max=2**31 - 1)


def _seconds(name: str, text: str) -> Any:
    return option(name, text, _OPERATION, min=0, max=86_400)


@dataclass(frozen=True)
class ServerOptions:
    """The flags that routers and shards share."""

    host: Annotated[str, option("host", "The address to listen on.")] = Settings.host
    tls_cert: Annotated[
        Path | None,
        option("tls-cert", "Serve TLS with this certificate, and call shards over TLS.", SECURITY),
    ] = None
    tls_key: Annotated[Path | None, option("tls-key", "Its private key.", SECURITY)] = None
    tls_ca: Annotated[
        Path | None, option("tls-ca", "The CA of shards' and callers' certificates.", SECURITY)
    ] = None
    mutual_tls: Annotated[
        bool, option("mutual-tls", "Require callers to show a certificate.", SECURITY)
    ] = False
    tls_server_name: Annotated[
        str | None, option("tls-server-name", "The name in the shards' certificates.", SECURITY)
    ] = None
    token_file: TokenFile = None
    max_queued_requests: Annotated[
        int, _count("max-queued-requests", "Requests held at once; more get Overloaded.")
    ] = Settings.max_queued_requests
    max_queued_bytes: Annotated[
        int, _size("max-queued-bytes", "The same, in bytes of requests and replies.")
    ] = Settings.max_queued_bytes
    max_connections: Annotated[
        int, _count("max-connections", "Open connections on each port. Probes pass regardless.")
    ] = Settings.max_connections
    drain_delay_seconds: Annotated[
        float, _seconds("drain-delay-seconds", "After SIGTERM, serve on this long while unready.")
    ] = Settings.drain_delay_seconds
    drain_seconds: Annotated[
        float, _seconds("drain-seconds", "Then wait at most this long for open requests.")
    ] = Settings.drain_seconds
    slow_seconds: Annotated[
        float, _seconds("slow-seconds", "Log requests that take this long.")
    ] = Settings.slow_seconds
    log_format: Annotated[LogFormat, option("log-format", "How to log.", _OPERATION)] = "text"
    log_level: Annotated[LogLevel, option("log-level", "What to log.", _OPERATION)] = "info"

    def settings(self, port: int, http_port: int) -> Settings:
        return Settings(
            self.host.removeprefix("[").removesuffix("]"),
            port,
            http_port,
            self._security(),
            self.max_queued_requests,
            self.max_queued_bytes,
            self.drain_delay_seconds,
            self.drain_seconds,
            self.slow_seconds,
            self.max_connections,
        )

    def _security(self) -> Security:
        tls = self.tls_ca, self.tls_cert, self.tls_key, self.tls_server_name
        if (any(tls) or self.mutual_tls) and not (self.tls_cert and self.tls_key):
            raise Error("TLS on a server needs both --tls-cert and --tls-key")
        if self.mutual_tls and not self.tls_ca:
            raise Error("--mutual-tls needs --tls-ca, to check callers' certificates with")
        token = read_token(self.token_file) if self.token_file else None
        return Security(Tls(*tls) if any(tls) else None, token, self.mutual_tls)


@dataclass(frozen=True)
class LimitOptions:
    """The flags that set a router's `Limits`."""

    max_request_bytes: Annotated[
        int, _size("max-request-bytes", "The largest request.", most=2**30)
    ] = Limits.max_request_bytes
    max_reply_bytes: Annotated[
        int, _size("max-reply-bytes", "The most bytes of values in a reply.", most=2**31 - 2**20)
    ] = Limits.max_reply_bytes
    max_batch_size: Annotated[int, _count("max-batch-size", "The most samples in a request.")] = (
        Limits.max_batch_size
    )
    max_keys: Annotated[int, _count("max-keys", "The most keys in a request.")] = Limits.max_keys
    max_ids: Annotated[int, _count("max-ids", "The most ids in a request.")] = Limits.max_ids

    def limits(self) -> Limits:
        return Limits(**asdict(self))
