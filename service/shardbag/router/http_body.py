"""Reads the body of an HTTP lookup, within the router's limits."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import Request
from starlette.requests import ClientDisconnect

from shardbag.base.errors import Error, InvalidRequest
from shardbag.process.http import BodyTooLarge, EncodedBody
from shardbag.router.router import Router
from shardbag.transport.admission import HeldBytes
from shardbag.transport.responder import DEFAULT_TIMEOUT_SECONDS

_DISCARD_SECONDS = 5


async def read_body(router: Router, http: Request, held: HeldBytes) -> bytearray:
    """Only bytes that have arrived are held, so an upload that stalls takes no room."""
    body, chunks = bytearray(), http.stream()
    declared = http.headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() else 0
    try:
        _check_encoding(http)
        _check_size(router, size)
        router.server.admission.check(size)
        async with asyncio.timeout(DEFAULT_TIMEOUT_SECONDS):
            async for chunk in chunks:
                _check_size(router, len(body) + len(chunk))
                held.add(len(chunk))
                body += chunk
    except (ClientDisconnect, TimeoutError):
        raise InvalidRequest(f"the body stopped after {len(body)} bytes") from None
    except Error:
        if body or "expect" not in http.headers:
            body.clear()
            held.give_back()
            await _discard(chunks)
        raise
    return body


async def _discard(chunks: AsyncIterator[bytes]) -> None:
    """Many clients send all before they read, and would see a broken pipe, not the refusal."""
    with suppress(ClientDisconnect, TimeoutError):
        async with asyncio.timeout(_DISCARD_SECONDS):
            async for _ in chunks:
                pass


def _check_encoding(http: Request) -> None:
    for encoding in ",".join(http.headers.getlist("content-encoding")).split(","):
        if encoding.strip().lower() not in ("", "identity"):
            raise EncodedBody(
                f"Content-Encoding {encoding.strip()!r:.80} is not supported; do not compress"
            )


def _check_size(router: Router, size: int) -> None:
    try:
        router.limits.check_request_bytes(size)
    except InvalidRequest as error:
        raise BodyTooLarge(*error.args) from None
