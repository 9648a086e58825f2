"""How long a request to object storage is tried: for minutes, but in a poll only briefly."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

RETRY_SECONDS = 180.0
LONGEST_PAUSE_SECONDS = 4.0
_FIRST_PAUSE_SECONDS = 0.1

is_polling = ContextVar("is_polling", default=False)


@contextmanager
def polling() -> Iterator[None]:
    """Meanwhile, requests give up within seconds. A poll is repeated anyway, and must report."""
    token = is_polling.set(True)
    try:
        yield
    finally:
        is_polling.reset(token)


# obstore can wait this long by itself, but Ctrl-C and SIGTERM would then wait with it.
def retried(request: Callable[[], T], may_pass: Callable[[Exception], bool]) -> T:
    give_up_at = time.monotonic() + (0 if is_polling.get() else RETRY_SECONDS)
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return request()
        except Exception as error:
            if not may_pass(error) or time.monotonic() >= give_up_at:
                raise
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
