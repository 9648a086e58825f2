"""A server's TLS files, which may be renewed while it runs."""

import asyncio
import base64
import logging
import re
import ssl
import time
from datetime import UTC, datetime

import grpc

from shardbag.base.errors import Error
from shardbag.transport.security import Tls
from shardbag.transport.threads import on_own_thread
from shardbag.transport.tls_files import Loaded, load

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_PEM = re.compile(rb"-----BEGIN (?:X509 |TRUSTED )?CERTIFICATE-----([^-]+)")
_VERSION_TAG, _UTC_TIME_TAG = 0xA0, 0x17


class Certificates:
    """The last good certificate, key and CAs. Both ports use them for each new connection."""

    def __init__(self, tls: Tls, mutual_tls: bool) -> None:
        self._tls, self._is_mutual = tls, mutual_tls
        self._loaded = self._given_to_grpc = self._load(None)
        self.expires_at = _validity(self._loaded)[1]
        self._problem = ""

    @property
    def context(self) -> ssl.SSLContext:
        return self._loaded.context

    def grpc_credentials(self) -> grpc.ServerCredentials:
        def renewed() -> grpc.ServerCertificateConfiguration | None:
            # gRPC asks on a thread of its own, before each handshake.
            if (loaded := self._loaded) is self._given_to_grpc:
                return None
            self._given_to_grpc = loaded
            return _configuration(loaded)

        first = _configuration(self._given_to_grpc)
        return grpc.dynamic_ssl_server_credentials(first, renewed, self._is_mutual)  # type: ignore[arg-type]

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.renew()

    async def renew(self) -> None:
        try:
            loaded = await on_own_thread(lambda: self._load(self._loaded), "tls", daemon=False)
            if loaded is not self._loaded:
                self._adopt(loaded)
            self._problem = ""
        except Error as error:
            if self._problem != str(error):
                self._problem = str(error)
                log.warning("still serving the last good TLS files: %s", error)

    def _adopt(self, loaded: Loaded) -> None:
        (start, end), now = _validity(loaded), time.time()
        if not start <= now < end and now < self.expires_at:
            raise Error(f"{self._tls.cert} is valid only from {_date(start)} to {_date(end)}")
        self._loaded, self.expires_at = loaded, end
        log.info("serving new TLS files; the certificate expires on %s", _date(end))

    def _load(self, last: Loaded | None) -> Loaded:
        def build() -> ssl.SSLContext:
            context = self._tls._context(is_server=True)
            # The kubelet's probes have no certificate, so the HTTP app is what asks for one.
            context.verify_mode = ssl.CERT_OPTIONAL if self._is_mutual else ssl.CERT_NONE
            return context

        return load(self._tls, self._tls.ca if self._is_mutual else None, build, last)


def _configuration(loaded: Loaded) -> grpc.ServerCertificateConfiguration:
    ca, key, cert = loaded.pems
    return grpc.ssl_server_certificate_configuration([(key or b"", cert or b"")], ca)


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _validity(loaded: Loaded) -> tuple[float, float]:
    """Of the file's first certificate (RFC 5280, 4.1). `ssl` shows it only for a valid peer's."""
    try:
        der = base64.b64decode(_PEM.findall(loaded.pems.cert or b"")[0])
        signed = _elements(_elements(der)[0][1])[0][1]
        fields = [body for tag, body in _elements(signed) if tag != _VERSION_TAG]
        start, end = (_seconds(*each) for each in _elements(fields[3]))
    except (ValueError, IndexError):
        raise Error("cannot read the dates of the TLS certificate") from None
    return start, end


def _elements(der: bytes) -> list[tuple[int, bytes]]:
    """The tags and bodies of DER elements that follow one another."""
    found = []
    while der:
        start, size = 2, der[1]
        if size > 127:
            start += size & 127
            size = int.from_bytes(der[2:start])
        found.append((der[0], der[start : start + size]))
        der = der[start + size :]
    return found


def _seconds(tag: int, text: bytes) -> float:
    if tag == _UTC_TIME_TAG:
        text = (b"19" if text >= b"50" else b"20") + text
    return datetime.strptime(text.decode(), "%Y%m%d%H%M%S%z").timestamp()
