"""`HOST:PORT` addresses."""

import ipaddress
import socket
from functools import partial
from typing import NamedTuple

from shardbag.base.errors import Error, Unavailable
from shardbag.transport.threads import on_own_thread


class Address(NamedTuple):
    """A host name or IP address, and a port. An IPv6 `host` has brackets only when printed."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = str(text).strip().rpartition(":")
        bare = host.removeprefix("[").removesuffix("]")
        if not bare or "/" in bare or (":" in host and host == bare) or not port.isdecimal():
            raise Error(f"{text!r} is not an address; write HOST:PORT, like 127.0.0.1:50051")
        if len(port) > 5 or not 0 < int(port) < 2**16:
            raise Error(f"{text!r} is not an address; ports run from 1 to 65535")
        return cls(bare, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.ip is not None and self.ip.is_loopback


async def resolve(name: Address) -> list[Address]:
    """Every address that a name has now."""
    if name.ip is not None:
        return [name]
    ask = partial(socket.getaddrinfo, name.host, name.port, 0, socket.SOCK_STREAM)
    try:
        # A daemon, so that a query that blocks does not hold up the exit.
        found = await on_own_thread(ask, "resolve", daemon=True)
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"cannot resolve {name.host!r}: {error}") from None
    return sorted({Address(str(entry[4][0]), name.port) for entry in found})
