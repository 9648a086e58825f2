"""`AsyncClient`: lookups from asyncio code."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from shardbag.client.direct import Direct
from shardbag.client.routed import Routers
from shardbag.client.throttle import Throttle
from shardbag.core.errors import DeadlineExceeded, Error, InvalidRequest
from shardbag.core.features import BagsByFeature, Features, make_options, make_request
from shardbag.core.model import Model
from shardbag.core.numbers import as_timeout
from shardbag.core.pooled import Pooled
from shardbag.core.request import ReplyDtype
from shardbag.core.variable import expand
from shardbag.fanout.batcher import Batcher
from shardbag.fanout.peers import targets_of
from shardbag.wire.models import as_json
from shardbag.wire.security import Security, Tls

T = TypeVar("T")

DEFAULT_MAX_PENDING = 16_384


class _Session(NamedTuple):
    loop: asyncio.AbstractEventLoop
    routers: Routers
    direct: Direct | None
    batcher: Batcher


class AsyncClient:
    """Connects on first use, and belongs to that event loop. Concurrent lookups share messages.

    `address` is a router's `HOST:PORT`, or several; a name may resolve to many. With `direct`,
    lookups go straight to the shards. `model`, if given, must be the served model's name.
    """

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
        self._security = Security(tls, token)
        names = list(address) if isinstance(address, list | tuple) else [str(address)]
        self._targets = targets_of(names, self._security)
        self._timeout = as_timeout(timeout)
        self._is_direct = direct
        self._options = make_options(model, None, None, dtype, False)
        self._throttle = Throttle(max_pending, self._timeout)
        self._id_prefix, self._counter = secrets.token_hex(4), itertools.count(1)
        self._session: _Session | None = None
        self._is_closed = False

    async def lookup(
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
        """Pool each feature's bags, as the model's EmbeddingBagCollection would.

        `features` is a dict with one list of ids for each sample, a `JaggedBatch`, a TorchRec
        KeyedJaggedTensor, or a list of those two. `weights` goes with a dict, and has its shape.
        So does `inverse_indices`: for features with fewer bags, which bag each sample has.
        """
        options = self._options
        if version is not None or tables is not None or dtype is not None or allow_partial:
            dtype = options.dtype if dtype is None else dtype
            options = make_options(options.model, version, tables, dtype, allow_partial)
        seconds = self._timeout if timeout is None else as_timeout(timeout)
        if request_id is None:
            request_id = f"{self._id_prefix}-{next(self._counter)}"
        elif not (
            isinstance(request_id, str) and request_id.isprintable() and len(request_id) < 129
        ):
            raise InvalidRequest("request_id must be printable text of at most 128 characters")
        try:
            request = make_request(
                features, weights, batch_size, options, request_id, inverse_indices
            )
            batcher, throttle, started = self._connected().batcher, self._throttle, time.monotonic()
            throttle.enter(size := 8 * request.num_ids)
            try:
                pooled = await batcher.lookup(request, started + seconds)
            except DeadlineExceeded:
                throttle.expired(seconds)
                raise
            finally:
                throttle.leave(size)
            throttle.answered(started)
            if request.inverse is not None:
                expand(pooled, request.inverse, request.batch_size)
            return pooled
        except Error as error:
            error.request_id = request_id
            raise

    async def model(self, version: int | None = None) -> Model:
        """The served model's tables, outputs, features and pieces."""
        options = make_options(self._options.model, version, None, "fp32", False)
        routers = self._connected().routers
        return await self._in_time(routers.model(options.model, options.version, self._timeout))

    async def status(self) -> dict[str, Any]:
        """A router's view of its shards, as `GET /v1/shards` gives it."""
        routers = self._connected().routers
        return as_json(await self._in_time(routers.cluster(self._timeout)))

    async def close(self) -> None:
        """Lookups that are under way fail."""
        session, self._session, self._is_closed = self._session, None, True
        if session is not None:
            session.batcher.close(Error("the client was closed"))
            if session.direct is not None:
                await session.direct.close()
            await session.routers.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _connected(self) -> _Session:
        loop = asyncio.get_running_loop()
        if self._session is None:
            if self._is_closed:
                raise Error("the client is closed")
            routers = Routers(self._targets, self._security)
            direct = Direct(routers, self._security) if self._is_direct else None
            self._session = _Session(loop, routers, direct, Batcher((direct or routers).lookup))
        elif self._session.loop is not loop:
            raise Error("an AsyncClient works on one event loop; make one for each, or use Client")
        return self._session

    async def _in_time(self, call: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(call, self._timeout)
        except TimeoutError:
            raise DeadlineExceeded(f"no answer came within {self._timeout:g} s") from None
