"""Reading TLS files that may be replaced at any moment, one file at a time."""

import logging
import os
import ssl
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shardbag.base.errors import Error
from shardbag.transport.security import Tls
from shardbag.transport.threads import on_own_thread

log = logging.getLogger(__name__)


class Pems(NamedTuple):
    """What a CA file, a key file and a certificate file held. None where there is no file."""

    ca: bytes | None
    key: bytes | None
    cert: bytes | None


class Loaded(NamedTuple):
    """Files that OpenSSL has accepted: their bytes for gRPC, and a context for asyncio."""

    pems: Pems
    context: ssl.SSLContext


def load(
    tls: Tls, ca: str | Path | None, build: Callable[[], ssl.SSLContext], last: Loaded | None
) -> Loaded:
    """Blocks. Returns `last` itself if the files are unchanged, and raises if they are bad."""
    while True:
        pems = _read_all(tls, ca)
        if last is not None and pems == last.pems:
            return last
        context = build()
        # OpenSSL reads the files by itself, so they must not have changed meanwhile.
        if _read_all(tls, ca) == pems:
            return Loaded(pems, context)


def _read_all(tls: Tls, ca: str | Path | None) -> Pems:
    return Pems(_read(ca, "CA file"), _read(tls.key, "key"), _read(tls.cert, "certificate"))


def _read(path: str | Path | None, what: str) -> bytes | None:
    try:
        return None if path is None else Path(path).read_bytes()
    except OSError as error:
        raise Error(f"cannot use the TLS {what} {path}: {error}") from None


# By the identity of each `Tls`, for as long as it lives.
_last_good: dict[int, Loaded] = {}
# Connections that are dialled together share one load. A fork waits for it, since a child would
# inherit whichever of OpenSSL's locks the thread held.
_loading = threading.Lock()
os.register_at_fork(
    before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
)


async def for_caller(tls: Tls) -> Loaded:
    """The files as they are now or, while they cannot be used, as they last could be."""
    # No daemon, since OpenSSL frees its state at exit.
    return await on_own_thread(lambda: _load_for_caller(tls), "tls", daemon=False)


def _load_for_caller(tls: Tls) -> Loaded:
    def build() -> ssl.SSLContext:
        context = tls._context()
        if tls.ca is None:
            context.load_default_certs()
        # As in gRPC, the CA file may hold an intermediate CA, or the server's own certificate.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.set_alpn_protocols(["h2"])
        return context

    with _loading:
        last = _last_good.get(id(tls))
        try:
            # Left to itself, grpcio would trust the CAs that it ships with, and not the system's.
            ca = tls.ca or ssl.get_default_verify_paths().cafile
            loaded = _last_good[id(tls)] = load(tls, ca, build, last)
        except Error as error:
            if last is None:
                raise
            log.warning("connecting with the last good TLS files: %s", error)
            return last
        if last is None:
            weakref.finalize(tls, _last_good.pop, id(tls), None)
        return loaded
