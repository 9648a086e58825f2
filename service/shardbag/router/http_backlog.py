"""Sheds HTTP lookups before they are parsed, since JSON is most of their cost."""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import Request

from shardbag.base.errors import DeadlineExceeded
from shardbag.cluster.catalog import Catalog
from shardbag.router.backlog import Backlog
from shardbag.transport.responder import DEFAULT_TIMEOUT_SECONDS

# Only a top-level field can be followed by a string or a number. A miss just sheds less exactly.
_MODEL = re.compile(rb'"model"\s*:\s*"([^"]{1,255})"')
_TIMEOUT = re.compile(rb'"timeout"\s*:\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)[\s,}]')
_REMEMBER_SECONDS = 30.0
_LEAST_PATIENCE = 0.1
_MOST_EMPTY_TURNS = 16


class HttpBacklogs:
    """Few HTTP callers state a deadline, so it is also learned from those that hang up."""

    def __init__(self, catalog: Catalog, has_unaccepted: Callable[[], bool]) -> None:
        self._catalog, self._has_unaccepted = catalog, has_unaccepted
        self._backlogs: dict[str, Backlog] = defaultdict(Backlog)
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._patience: dict[str, tuple[float, float]] = {}
        """By model: the seconds after which a caller had gone, and until when that counts."""

    def model_of(self, body: bytearray) -> str:
        named = _MODEL.search(body) if self._catalog.is_root else None
        return self._catalog.label_for(named[1].decode(errors="replace") if named else None)

    @asynccontextmanager
    async def holding(
        self, http: Request, body: bytearray, model: str, timeout_unit: float
    ) -> AsyncIterator[None]:
        started, stated = time.monotonic(), _TIMEOUT.search(body)
        backlog = self._backlogs[model]
        seconds = float(stated[1]) * timeout_unit if stated else 0
        backlog.enter(seconds or self._patience_for(model))

        async def watch() -> None:
            await http.receive()  # After the body, the only news is that the caller has gone.
            if backlog.is_busy:
                now = time.monotonic()
                waited = min(self._patience_for(model), now - started)
                self._patience[model] = max(waited, _LEAST_PATIENCE), now + _REMEMBER_SECONDS

        watching = asyncio.create_task(watch())
        try:
            # uvloop accepts one connection a turn. If each turn parsed a body too, the queue would
            # form in the kernel, where it cannot be seen. Once none waits there, more turns would
            # only let callers that are refused, and retry at once, starve the others.
            async with self._turns[model]:
                for _ in range(_MOST_EMPTY_TURNS):
                    await asyncio.sleep(0)
                    if not self._has_unaccepted():
                        break
            if watching.done():
                raise DeadlineExceeded("the caller hung up while the request was waiting")
            yield
        except BaseException:
            backlog.failed(has_expired=False)
            raise
        finally:
            watching.cancel()
        backlog.answered(time.monotonic() - started)

    def _patience_for(self, model: str) -> float:
        seconds, until = self._patience.get(model, (0, 0))
        return seconds if time.monotonic() < until else DEFAULT_TIMEOUT_SECONDS
