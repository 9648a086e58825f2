"""Listening sockets, with an error that names the flag to change."""

import os
import resource
import socket

from shardbag.base.errors import Error
from shardbag.transport.addresses import Address


def allow_open_files(count: int) -> None:
    """The usual soft limit of 1,024 would let callers use up every file before any bound held."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, UnicodeError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "the host is not known"
        raise Error(
            f"cannot listen on {Address(host, port)}: {cause}; choose another {flag} or --host"
        ) from None
