"""A client's part in its application's traces. It sets up no SDK of its own."""

import sys
from collections.abc import Callable
from functools import cache

from shardbag.base.context import Span


def start_lookup_span() -> Span | None:
    """Call it on the caller's thread. An application that has spans has imported their API."""
    return _starter()() if "opentelemetry.trace" in sys.modules else None


@cache
def _starter() -> Callable[[], Span | None]:
    from shardbag.tracing.spans import start_in_client

    return start_in_client
