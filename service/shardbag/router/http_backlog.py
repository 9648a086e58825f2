"""Sheds HTTP lookups before they are parsed, since JSON is most of their cost."""

import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Request

from shardbag.cluster.catalog import Catalog
from shardbag.router.backlog import Backlog
from shardbag.transport.responder import DEFAULT_TIMEOUT_SECONDS

# Only a top-level field can be followed by a string or a number. A miss just sheds less exactly.
_MODEL = re.compile(rb'"model"\s*:\s*"([^"]{1,255})"')
_TIMEOUT = re.compile(rb'"timeout"\s*:\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)[\s,}]')
_REMEMBER_SECONDS = 30.0
_LEAST_PATIENCE_SECONDS = 0.1


class HttpBacklogs:
    """Few HTTP callers state a deadline, so it is also learned from those that hang up."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._backlogs: dict[str, Backlog] = defaultdict(Backlog)
        self._patience: dict[str, tuple[float, float]] = {}
        """By model: the seconds after which a caller had gone, and until when that counts."""

    def model_of(self, body: bytearray) -> str:
        named = _MODEL.search(body) if self._catalog.is_root else None
        return self._catalog.label_for(named[1].decode(errors="replace") if named else None)

    @asynccontextmanager
    async def holding(self, http: Request, body: bytearray, model: str) -> AsyncIterator[None]:
        started, stated = time.monotonic(), _TIMEOUT.search(body)
        patience, until = self._patience.get(model, (0, 0))
        patience = patience if started < until else DEFAULT_TIMEOUT_SECONDS
        backlog, is_answered = self._backlogs[model], False
        backlog.enter(float(stated[1]) if stated else patience)
        try:
            yield
            is_answered = True
        finally:
            backlog.leave(is_answered)
        if backlog.is_busy and await http.is_disconnected():
            now = time.monotonic()
            patience = max(min(patience, now - started), _LEAST_PATIENCE_SECONDS)
            self._patience[model] = patience, now + _REMEMBER_SECONDS
