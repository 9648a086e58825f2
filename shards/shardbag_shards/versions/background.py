"""Running a long load so that lookups hardly notice it."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from shardbag.store.blocks import is_gentle

T = TypeVar("T")

# Not the lowest: a thread that gets no time at all might be holding the GIL.
_NICENESS = 10
# By default, each time the event loop needs the GIL it may wait 5 ms for a thread that has it.
_SWITCH_SECONDS, _USUAL_SWITCH_SECONDS = 0.0002, sys.getswitchinterval()

_lock = threading.Lock()
_running: list[object] = []


def in_background(work: Callable[[], T]) -> T:
    """Run `work` at a low priority, and wait for it.

    It gets a thread of its own, since a thread's priority cannot be raised again.
    """
    with _lock:
        _running.append(work)
        sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        with ThreadPoolExecutor(1, "load", _lower_priority) as thread:
            return thread.submit(work).result()
    finally:
        with _lock:
            _running.remove(work)
            if not _running:  # Several models may be loading.
                sys.setswitchinterval(_USUAL_SWITCH_SECONDS)


def _lower_priority() -> None:
    """Only on Linux does a thread have a priority of its own. Its children inherit it."""
    is_gentle.set(True)
    if sys.platform == "linux":
        with suppress(OSError):
            thread = threading.get_native_id()
            os.setpriority(
                os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS
            )
