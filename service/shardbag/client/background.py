"""The event loop, on a thread of its own, that runs every blocking `Client` of a process."""

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import uvloop

from shardbag.base.errors import Error
from shardbag.transport.streams.forks import keep_forever

T = TypeVar("T")

_PAUSE_WITHIN_SECONDS = 1.0


class BackgroundLoop:
    """Starts on first use, and again in a forked child, since a fork copies no other thread."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread: int | None = None
        self._exiting_thread: int | None = None
        self._starting = threading.Lock()
        self._forking = threading.local()
        os.register_at_fork(
            before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._forget
        )

    def why_unable_to_wait(self) -> str:
        """Why the calling thread would wait for the loop forever, if it would."""
        thread = threading.get_ident()
        if thread == self._exiting_thread or sys.is_finalizing():
            return "Python is shutting down, and the client's thread has stopped"
        if thread == self._loop_thread:
            return "a Client cannot be used on its own thread, as by a __del__ that runs there"
        return ""

    def running_loop(self) -> asyncio.AbstractEventLoop:
        while self.loop is None:
            started = SimpleQueue[Exception | None]()
            threading.Thread(target=self._run, args=[started], name="shardbag", daemon=True).start()
            if (error := started.get()) is not None:
                raise error
        return self.loop

    def stop_for_exit(self) -> None:
        """Python would kill the thread wherever it is, which in torch's code aborts the process."""
        if self.loop is not None:
            self._pause()
            self._exiting_thread = threading.get_ident()

    def _run(self, started: SimpleQueue[Exception | None]) -> None:
        """The loop is made on this thread, where Ctrl-C cannot leave the job half done."""
        with self._starting:
            if self.loop is not None:
                started.put(None)
                return
            try:
                self.loop = loop = uvloop.new_event_loop()
            except Exception as error:
                started.put(error)
                return
        self._loop_thread = threading.get_ident()
        started.put(None)
        loop.run_forever()

    def _pause(self) -> SimpleQueue[None]:
        """Hold the loop between two callbacks, until something is put in the returned queue."""
        paused, resume = SimpleQueue[None](), SimpleQueue[None]()

        def hold() -> None:
            paused.put(None)
            resume.get()

        if self.loop is not None and not self.why_unable_to_wait():
            self.loop.call_soon_threadsafe(hold)
            try:
                with suppress(Empty):
                    paused.get(timeout=_PAUSE_WITHIN_SECONDS)
            except BaseException:
                resume.put(None)
                raise
        return resume

    def _before_fork(self) -> None:
        """A child must inherit no lock that the loop's thread holds, such as one of OpenSSL's."""
        self._forking.resume = self._pause()

    def _after_fork(self) -> None:
        if (resume := vars(self._forking).pop("resume", None)) is not None:
            resume.put(None)

    def _forget(self) -> None:
        keep_forever(self.loop)
        self.loop, self._loop_thread, self._starting = None, None, threading.Lock()


class _AfterExitHandlers:
    """atexit lets go of this once all its handlers have run, any of which may need a client."""

    def __del__(self) -> None:
        background.stop_for_exit()


background = BackgroundLoop()
atexit.register(lambda _: None, _AfterExitHandlers())


class BackgroundCall(Generic[T]):
    """A coroutine that runs on the background loop, for one other thread to wait for.

    A concurrent Future would not do: Ctrl-C can leave its lock held, which would stop the loop.
    """

    def __init__(self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> None:
        if why := background.why_unable_to_wait():
            raise Error(why)
        self._loop = background.running_loop()
        self._task: asyncio.Task[T] | None = None
        self._finished = SimpleQueue[T | BaseException]()
        self._is_awaited = False
        self._loop.call_soon_threadsafe(self._start, function, arguments)

    def result(self) -> T:
        """Wait for the outcome, which is given only once. Ctrl-C cancels the call."""
        if self._loop is not background.loop:
            raise Error("this lookup was started before the process forked; start it again")
        if self._is_awaited:
            raise Error("this call has already been waited for; start it again")
        self._is_awaited = True
        try:
            outcome = self._finished.get()
        except BaseException:
            self._loop.call_soon_threadsafe(self._cancel)
            raise
        if not isinstance(outcome, BaseException):
            return outcome
        try:
            raise outcome
        finally:
            del outcome  # Its traceback leads here, and would keep the request in a cycle.

    def _start(self, function: Callable[..., Coroutine[Any, Any, T]], arguments: Any) -> None:
        self._task = self._loop.create_task(function(*arguments))
        self._task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[T]) -> None:
        # Not the task itself: freeing one runs a callback, in which Python would ignore Ctrl-C.
        self._task = None
        if task.cancelled():
            self._finished.put(Error("the call was cancelled"))
        else:
            self._finished.put(task.exception() or task.result())

    def _cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()
