"""Blocking work that a connection needs, kept off its event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def on_own_thread(work: Callable[[], T], name: str, daemon: bool) -> T:
    """A pool would not survive a fork, and takes no work once the main thread has ended."""
    answer: Future[T] = Future()

    def run() -> None:
        if answer.set_running_or_notify_cancel():
            try:
                answer.set_result(work())
            except Exception as error:
                answer.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=daemon).start()
    except RuntimeError:  # Python 3.12 starts no thread once the interpreter is exiting.
        run()
    return await asyncio.wrap_future(answer)
