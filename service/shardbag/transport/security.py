"""TLS and bearer tokens, for both ends of a connection."""

import hmac
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from shardbag.base.errors import Error, Unauthenticated


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files.

    `ca` verifies the other end; without it, the system's CAs do. `cert` and `key` identify
    this end. `server_name` is the name that servers' certificates carry, when it is not the one
    that they are dialled by. Files that are replaced are used from the next connection on.
    """

    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise Error("a TLS certificate and its key must be given together")
        try:
            (self.server_name or "").encode("idna")
        except UnicodeError:
            raise Error(f"the TLS server name {self.server_name!r} is not a host name") from None
        # gRPC reports a bad file only as a failed bind, so let OpenSSL name the cause.
        self._context()

    def _context(self, is_server: bool = False) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self.ca is not None:
                context.load_verify_locations(self.ca)
        except OSError as error:
            raise Error(f"cannot use the TLS CA file {self.ca}: {error}") from None
        try:
            if self.cert is not None:
                context.load_cert_chain(self.cert, self.key, password=lambda: "")
        except OSError as error:
            raise Error(
                f"cannot use the TLS certificate {self.cert} with the key {self.key}: {error}"
            ) from None
        return context


@dataclass(frozen=True)
class Security:
    """A process presents these credentials to servers and, if it is one, asks them of callers."""

    tls: Tls | None = None
    token: str | None = field(default=None, repr=False)
    mutual_tls: bool = False

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            raise Error("a token must be one word of printable ASCII")

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return () if self.token is None else (("authorization", f"Bearer {self.token}"),)

    def check_token(self, authorization: str | None) -> None:
        if self.token is None:
            return
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("this server needs a bearer token")
        if not hmac.compare_digest(token.strip().encode(errors="replace"), self.token.encode()):
            raise Unauthenticated("the bearer token is wrong")


def read_token(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise Error(f"the token file {path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
