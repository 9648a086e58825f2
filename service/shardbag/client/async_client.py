"""`AsyncClient`: lookups from asyncio code."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from shardbag.base.context import CallContext
from shardbag.base.errors import DeadlineExceeded, Error
from shardbag.base.numbers import as_count, as_timeout
from shardbag.base.timings import timings_of
from shardbag.client.session import Session
from shardbag.client.throttle import Throttle
from shardbag.messages.models import as_json
from shardbag.model.model import Model
from shardbag.request.features import BagsByFeature, Features, make_options, make_request
from shardbag.request.pooled import Pooled
from shardbag.request.request import Options, ReplyDtype, Request
from shardbag.request.request_ids import as_request_id, new_request_id
from shardbag.tracing.client import start_lookup_span
from shardbag.transport.peers import targets_of
from shardbag.transport.security import Security, Tls
from shardbag.transport.streams.interface import Transport, as_transport

T = TypeVar("T")

DEFAULT_MAX_PENDING = 16_384


class AsyncClient:
    """Connects on first use, and again after a fork. Concurrent lookups share messages.

    It belongs to the event loop that it connected on, until that loop is closed.
    `address` is a router's `HOST:PORT`, or several; a name may resolve to many. With `direct`,
    lookups go straight to the shards. `model` is the model for calls that name none.
    `transport="grpcio"` costs more CPU, but can go through an HTTP proxy.
    `local_bytes` bounds the copies of small tables that it pools itself; 0 turns them off.
    A deep copy or a pickle connects by itself. A pickle has the token only with `pickle_token`.
    """

    # Defaults, since `__del__` also runs after a constructor that raised.
    _session: Session | None = None
    _is_closed = False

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
        transport: Transport = "builtin",
        local_bytes: int | None = None,
        pickle_token: bool = False,
    ) -> None:
        self._security = Security(tls, token)
        names = list(address) if isinstance(address, list | tuple) else [str(address)]
        self._targets = targets_of(names, self._security)
        self._timeout = as_timeout(timeout)
        self._is_direct, self._transport = direct, as_transport(transport)
        self._options = make_options(model, dtype=dtype)
        self._max_pending, self._pickle_token = max_pending, pickle_token
        self._local_bytes = None if local_bytes is None else as_count(local_bytes, "local_bytes")

    async def lookup(
        self,
        features: Features,
        weights: BagsByFeature | None = None,
        *,
        inverse_indices: BagsByFeature | None = None,
        batch_size: int | None = None,
        model: str | None = None,
        version: int | None = None,
        base: int | None = None,
        tables: Sequence[str] | None = None,
        dtype: ReplyDtype | None = None,
        allow_partial: bool = False,
        timeout: float | None = None,
        request_id: str | None = None,
        timings: bool = False,
    ) -> Pooled:
        """Pool each feature's bags, as the model's EmbeddingBagCollection would.

        `features` is a dict with one list of ids for each sample, a `JaggedBatch`, a TorchRec
        KeyedJaggedTensor, or a list of those two. `weights` goes with a dict, and has its shape.
        So does `inverse_indices`: for features with fewer bags, which bag each sample has.
        `version` asks for exactly that version, and `base` for the newest of that one's line.
        With `timings`, the answer's `.timings` says where the time went.
        """
        options = self._options_for(model, version, base, tables, dtype, allow_partial)
        request, context = self._prepare(
            features, options, weights, inverse_indices, batch_size, timeout, request_id, timings
        )
        return await self._send(request, context)

    async def model(
        self, version: int | None = None, *, model: str | None = None, base: int | None = None
    ) -> Model:
        """The served model's tables, outputs, features and pieces."""
        selector, routers = self._options_for(model, version, base)[:3], self._connected().routers
        return await self._in_time(routers.model(selector, self._timeout))

    async def models(self) -> list[str]:
        """The names of the models that are served."""
        report = await self._in_time(self._connected().routers.cluster(self._timeout))
        if report.is_root:
            return [each.name for each in report.models if each.version]
        return [report.model_name] if report.version else []

    async def status(self, *, model: str | None = None) -> dict[str, Any]:
        """A router's view of its shards, as `GET /v1/shards` gives it."""
        routers, name = self._connected().routers, self._options_for(model).model
        return as_json(await self._in_time(routers.cluster(self._timeout, name)))

    async def close(self) -> None:
        """Lookups that are under way fail."""
        self._is_closed = True
        if self._session is not None:
            await self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __del__(self) -> None:
        self._close_soon()

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_session": None, "_is_closed": False}
        if not self._pickle_token:
            state["_security"] = replace(self._security, token=None)
        return state

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__(), _security=self._security)
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def _options_for(
        self,
        model: Any,
        version: Any = None,
        base: Any = None,
        tables: Any = None,
        dtype: Any = None,
        allow_partial: Any = False,
    ) -> Options:
        if model is version is base is tables is dtype is None and not allow_partial:
            return self._options
        model = self._options.model if model is None else model
        dtype = self._options.dtype if dtype is None else dtype
        options = make_options(model, version, base, tables, dtype, allow_partial)
        return options if self._options.copies is None else options._replace(copies=b"")

    def _use_no_copies(self) -> None:
        """From now on every row comes from the shards, whatever this client or a router holds."""
        self._options = self._options._replace(copies=b"")

    def _prepare(
        self,
        features: Features,
        options: Options,
        weights: BagsByFeature | None = None,
        inverse_indices: BagsByFeature | None = None,
        batch_size: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        timings: bool = False,
    ) -> tuple[Request, CallContext]:
        """A lookup's request and context.

        This must run on the caller's thread: only there does a copy from a GPU wait for the
        caller's CUDA stream, and only there is the caller's span the current one.
        """
        seconds = self._timeout if timeout is None else as_timeout(timeout)
        name = new_request_id() if request_id is None else as_request_id(request_id)
        try:
            request = make_request(features, weights, batch_size, options, inverse_indices)
        except Error as error:
            error.request_id = name
            raise
        context = CallContext(seconds, (name,))
        context.wants_timings, context.span = bool(timings), start_lookup_span()
        return request, context

    async def _send(self, request: Request, context: CallContext) -> Pooled:
        try:
            pooled = await self._connected().lookup(request, context)
        except BaseException as error:
            if isinstance(error, Error):
                error.request_id = context.request_ids[0]
            if context.span is not None:
                context.span.end(error, context)
            raise
        if context.wants_timings:
            pooled.timings = timings_of(context)
        if context.span is not None:
            context.span.end(None, context)
        return pooled

    def _close_soon(self) -> None:
        """As `close`, from any thread, without waiting."""
        self._is_closed = True
        if self._session is not None:
            self._session.close_soon()

    def _connected(self) -> Session:
        if self._is_closed:
            raise Error("the client is closed")
        if self._session is None or not self._session.is_alive:
            self._session = Session(
                self._targets,
                self._security,
                self._transport,
                self._is_direct,
                partial(Throttle, self._max_pending, self._timeout),
                self._local_bytes,
            )
        elif self._session.loop is not asyncio.get_running_loop():
            raise Error("an AsyncClient works on one event loop; make one for each, or use Client")
        return self._session

    async def _in_time(self, call: Awaitable[T]) -> T:
        try:
            # On Python 3.11, `wait_for` loses a cancellation that comes as the call ends.
            async with asyncio.timeout(self._timeout):
                return await call
        except TimeoutError:
            raise DeadlineExceeded(f"no answer came within {self._timeout:g} s") from None
