"""What the router's HTTP fronts share: threads for large JSON, and the sending of an answer."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from shardbag.process.http import Json
from shardbag.transport.admission import Reservation
from shardbag.transport.responder import DEFAULT_TIMEOUT_SECONDS

T = TypeVar("T")

# Up to here JSON takes milliseconds. On a thread it would hold the GIL for as long.
INLINE_BYTES, INLINE_VALUES = 2**18, 2**13
# JSON holds the GIL, so more threads would only starve the event loop.
_json_threads = ThreadPoolExecutor(2, "json")


async def on_json_thread(work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_json_threads, work, *arguments)


class HttpAnswer(StreamingResponse):
    """Keeps its place in the queue until it has been sent, or given up on."""

    def __init__(
        self, chunks: Iterator[str | bytes | memoryview], request_id: str, reservation: Reservation
    ) -> None:
        super().__init__(chunks, headers={"X-Request-Id": request_id}, media_type=Json.media_type)
        self._reservation = reservation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Any) -> None:
            async with asyncio.timeout(DEFAULT_TIMEOUT_SECONDS):
                await send(message)

        try:
            await super().__call__(scope, receive, send_in_time)
        finally:
            self._reservation.give_back()
