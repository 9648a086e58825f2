"""What the shard server asks of its models."""

from collections.abc import Callable, Collection, Coroutine
from typing import Any, Protocol

from shardbag.v1.model_pb2 import ShardStatus
from shardbag.v1.shards_pb2 import StatusRequest
from shardbag_shards.models.held_model import HeldModel


class Models(Protocol):
    """The models of one shard process. Only the event loop may use it."""

    @property
    def all(self) -> Collection[HeldModel]: ...

    @property
    def are_several(self) -> bool: ...

    @property
    def only_name(self) -> str:
        """Its one model's name. A root has none."""

    def find(self, name: str) -> HeldModel | None:
        """The model that a call names. Older callers name none."""

    def answer_status(self, request: StatusRequest, status: ShardStatus) -> None:
        """Record the caller's leases, and describe the models that it asks about."""

    def why_unready(self) -> str: ...

    def run(
        self, on_change: Callable[[], None], set_ready: Callable[[], None]
    ) -> Coroutine[Any, Any, None]:
        """Follow the storage for ever. If this raises, the process ends."""
