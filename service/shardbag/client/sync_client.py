"""`Client`: blocking lookups, from any number of threads."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from shardbag.client.async_client import DEFAULT_MAX_PENDING, AsyncClient
from shardbag.client.background import BackgroundCall, background
from shardbag.model.model import Model
from shardbag.request.features import BagsByFeature, Features
from shardbag.request.pooled import Pooled
from shardbag.request.request import ReplyDtype, Selector
from shardbag.transport.security import Tls
from shardbag.transport.streams.interface import Transport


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
        transport: Transport = "builtin",
        local_bytes: int | None = None,
        pickle_token: bool = False,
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
            transport=transport,
            local_bytes=local_bytes,
            pickle_token=pickle_token,
        )

    def lookup(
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
        """Pool each feature's bags; see `AsyncClient.lookup`."""
        options = self._client._options_for(model, version, base, tables, dtype, allow_partial)
        request, context = self._client._prepare(
            features, options, weights, inverse_indices, batch_size, timeout, request_id, timings
        )
        return BackgroundCall(self._client._send, request, context).result()

    def _start_lookup(
        self,
        features: Features,
        selector: Selector = (None, None, None),
        tables: Sequence[str] | None = None,
    ) -> BackgroundCall[Pooled]:
        """As `lookup`, without waiting. The features must not change until it is done."""
        options = self._client._options_for(*selector, tables)
        return BackgroundCall(self._client._send, *self._client._prepare(features, options))

    def model(
        self, version: int | None = None, *, model: str | None = None, base: int | None = None
    ) -> Model:
        """The served model's tables, outputs, features and pieces."""
        return BackgroundCall(partial(self._client.model, version, model=model, base=base)).result()

    def models(self) -> list[str]:
        """The names of the models that are served."""
        return BackgroundCall(self._client.models).result()

    def status(self, *, model: str | None = None) -> dict[str, Any]:
        """A router's view of its shards, as `GET /v1/shards` gives it."""
        return BackgroundCall(partial(self._client.status, model=model)).result()

    def close(self) -> None:
        """Lookups that are under way fail. It may be called from anywhere, and again."""
        if background.loop is None or background.why_unable_to_wait():
            self._client._close_soon()
        else:
            BackgroundCall(self._client.close).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
