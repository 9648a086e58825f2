"""Takes an HTTP lookup from its first byte to a parsed request, for both HTTP fronts."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Generic, NamedTuple, TypeVar

from fastapi import Request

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
        self._router, self._backlogs = router, HttpBacklogs(router.cluster.catalog)

    @asynccontextmanager
    async def read(
        self,
        http: Request,
        request_id: str,
        open_body: Callable[[bytearray], UnparsedBody[T]],
        model: str | None = None,
    ) -> AsyncIterator[tuple[T, int]]:
        """The request, which stays in the backlog meanwhile, and its size in bytes.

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
                await in_backlog.enter_async_context(waiting)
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
            yield parsed, size
