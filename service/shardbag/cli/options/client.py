"""Options of the commands that call a router."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from shardbag.transport.security import Tls, read_token
from shardbag.transport.streams.interface import Transport

RouterAddress = Annotated[
    str, typer.Argument(metavar="ADDRESS", help="A router's gRPC address, as HOST:PORT.")
]


def option(name: str, text: str, panel: str | None = None, **settings: Any) -> Any:
    """The flag `--name`, which the environment variable `SHARDBAG_NAME` also sets."""
    variable = "SHARDBAG_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=text, rich_help_panel=panel, **settings)


SECURITY = "Security"
TokenFile = Annotated[
    Path | None, option("token-file", "A file that holds the bearer token.", SECURITY)
]
TransportOption = Annotated[
    Transport, option("transport", "What carries outgoing calls. grpcio can use an HTTP proxy.")
]


@dataclass(frozen=True)
class ClientOptions:
    """The flags that say how a command connects to a router, and to which model."""

    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="Which of a root's models.")
    ] = None
    tls: Annotated[
        bool, option("tls", "Use TLS. Any other --tls option implies this.", SECURITY)
    ] = False
    tls_ca: Annotated[
        Path | None, option("tls-ca", "The CA that signed the servers' certificates.", SECURITY)
    ] = None
    tls_cert: Annotated[
        Path | None, option("tls-cert", "A client certificate, for mutual TLS.", SECURITY)
    ] = None
    tls_key: Annotated[Path | None, option("tls-key", "Its private key.", SECURITY)] = None
    tls_server_name: Annotated[
        str | None, option("tls-server-name", "The name in the servers' certificates.", SECURITY)
    ] = None
    token_file: TokenFile = None
    transport: TransportOption = "builtin"

    def client_options(self) -> dict[str, Any]:
        tls = self.tls_ca, self.tls_cert, self.tls_key, self.tls_server_name
        return {
            "model": self.model,
            "tls": Tls(*tls) if self.tls or any(tls) else None,
            "token": read_token(self.token_file) if self.token_file else None,
            "transport": self.transport,
        }
