"""Takes an HTTP lookup from its first byte to a parsed request, for both HTTP fronts."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Generic, NamedTuple, TypeVar

from fastapi import Request

from shardbag.base.context import CallContext
from shardbag.base.numbers import MAX_TIMEOUT_SECONDS
from shardbag.router.http_answer import INLINE_BYTES, on_json_thread
from shardbag.router.http_backlog import HttpBacklogs
from shardbag.router.http_body import read_body
from shardbag.router.router import Router
from shardbag.transport.admission import HeldBytes
from shardbag.transport.responder import context_for

T = TypeVar("T")


class UnparsedBody(NamedTuple, Generic[T]):
    """A body that has arrived, and how its front parses it."""

    text: bytearray
    """Its JSON."""
    bytes_once_parsed: Callable[[], int]
    parse: Callable[[], T]
    timeout_unit: float = 1.0
    """The seconds that `"timeout": 1` stands for."""


class LookupReader:
    """A router has one, since its fronts wait for the same event loop."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._backlogs = HttpBacklogs(router.cluster.catalog, router.server.has_unaccepted_http)

    @asynccontextmanager
    async def read(
        self,
        http: Request,
        request_id: str,
        open_body: Callable[[bytearray], UnparsedBody[T]],
        model: str | None = None,
    ) -> AsyncIterator[tuple[T, int, CallContext]]:
        """The request, which stays in the backlog meanwhile, its size in bytes, and its context.

        `model` is from the URL. Without one, the body may name it.
        """
        router, backlogs = self._router, self._backlogs
        context = context_for(None, (request_id,), http.headers.items())
        context.stage = "read"
        if model is not None:
            context.model = router.cluster.catalog.label_for(model)
        held = HeldBytes(router.server.admission)
        async with AsyncExitStack() as in_backlog:
            try:
                body = await read_body(router, http, held)
                size, (text, bytes_once_parsed, parse, timeout_unit) = len(body), open_body(body)
                if model is None:
                    context.model = backlogs.model_of(text)
                waiting = backlogs.holding(http, text, context.model, timeout_unit)
                context.enter("queue")
                await in_backlog.enter_async_context(waiting)
                context.enter("decode")
                if size <= INLINE_BYTES:
                    parsed = parse()
                else:
                    held.add(await on_json_thread(bytes_once_parsed))
                    parsed = await on_json_thread(parse)
                # The bytes are no longer counted, so they must be freed.
                text.clear()
                del body, bytes_once_parsed, parse
            except BaseException as error:
                router.server.recorder.failed(context, error)
                raise
            finally:
                held.give_back()
            start_timeout(context, context.seconds)
            yield parsed, size, context


def start_timeout(context: CallContext, seconds: float) -> None:
    """The wait in the backlog counts against it. Uploading and parsing the body do not."""
    context.seconds = min(seconds, MAX_TIMEOUT_SECONDS)
    context.deadline = time.monotonic() + context.seconds - context.stage_seconds["queue"]
