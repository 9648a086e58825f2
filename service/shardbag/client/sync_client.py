"""`Client`: blocking lookups, from any number of threads."""

import asyncio
import os
import threading
import weakref
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

import uvloop

from shardbag.client.async_client import DEFAULT_MAX_PENDING, AsyncClient
from shardbag.core.errors import Error
from shardbag.core.features import BagsByFeature, Features
from shardbag.core.model import Model
from shardbag.core.pooled import Pooled
from shardbag.core.request import ReplyDtype
from shardbag.wire.security import Tls

T = TypeVar("T")


class _Background:
    """The one event loop, on a thread of its own, that runs every `Client` of the process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pid = 0

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop is not None and self._pid != os.getpid():
            work.close()
            raise Error(
                "a Client was used before this process forked, and its thread is not in this one; "
                "start workers with spawn, or make the first lookup after the fork"
            )
        return asyncio.run_coroutine_threadsafe(work, self._loop or self._start())

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, nobody waits for the lookup.
            del future

    def close_later(self, client: AsyncClient) -> None:
        if self._loop is not None and self._pid == os.getpid():
            asyncio.run_coroutine_threadsafe(client.close(), self._loop)

    def _start(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = uvloop.new_event_loop()
                threading.Thread(target=loop.run_forever, name="shardbag", daemon=True).start()
                self._pid, self._loop = os.getpid(), loop
            return self._loop


_background = _Background()


class Client:
    """As `AsyncClient`, but blocking. Threads that share one also share its messages."""

    def __init__(
        self,
        address: str | Sequence[str],
        timeout: float = 5.0,
        *,
        direct: bool = False,
        dtype: ReplyDtype = "fp32",
        model: str | None = None,
        tls: Tls | None = None,
        token: str | None = None,
        max_pending: int = DEFAULT_MAX_PENDING,
    ) -> None:
        self._client = AsyncClient(
            address,
            timeout,
            direct=direct,
            dtype=dtype,
            model=model,
            tls=tls,
            token=token,
            max_pending=max_pending,
        )
        weakref.finalize(self, _background.close_later, self._client).atexit = False

    def lookup(
        self,
        features: Features,
        weights: BagsByFeature | None = None,
        *,
        inverse_indices: BagsByFeature | None = None,
        batch_size: int | None = None,
        version: int | None = None,
        tables: Sequence[str] | None = None,
        dtype: ReplyDtype | None = None,
        allow_partial: bool = False,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Pooled:
        """Pool each feature's bags; see `AsyncClient.lookup`."""
        return _background.run(
            self._client.lookup(
                features,
                weights,
                inverse_indices=inverse_indices,
                batch_size=batch_size,
                version=version,
                tables=tables,
                dtype=dtype,
                allow_partial=allow_partial,
                timeout=timeout,
                request_id=request_id,
            )
        )

    def _start_lookup(self, features: Features, **options: Any) -> Future[Pooled]:
        """As `lookup`, without waiting. The features must not change until it is done."""
        return _background.submit(self._client.lookup(features, **options))

    def model(self, version: int | None = None) -> Model:
        """The served model's tables, outputs, features and pieces."""
        return _background.run(self._client.model(version))

    def status(self) -> dict[str, Any]:
        """A router's view of its shards, as `GET /v1/shards` gives it."""
        return _background.run(self._client.status())

    def close(self) -> None:
        _background.run(self._client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
