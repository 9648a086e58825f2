"""Lookups of remote modules, kept to one version for the length of a forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial, update_wrapper
from typing import Any, Self

from torch import nn

from shardbag.client.sync_client import Client
from shardbag.core.batch import JaggedBatch
from shardbag.core.model import Model
from shardbag.core.pooled import Pooled
from shardbag.torch.tracing import leave_graph

# Inside a pass: the version that each model answered with first, by model id.
_pass: ContextVar[dict[str, int] | None] = ContextVar("shardbag_pass", default=None)


@contextmanager
def one_version() -> Iterator[None]:
    """All lookups of attached modules in this block use the version that answers the first.

    A call of an attached model is already such a block. Use this around several calls.
    """
    outer = _pass.get()
    token = _pass.set({} if outer is None else outer)
    try:
        yield
    finally:
        _pass.reset(token)


def make_one_pass(module: nn.Module) -> None:
    """Put the module's forward in a `one_version` block. Hooks would not see it end on Ctrl-C."""
    forward = module.forward
    if getattr(forward, "func", None) is not _in_one_pass:
        module.forward = update_wrapper(partial(_in_one_pass, forward), forward)


def _in_one_pass(forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    leave_graph("")
    with one_version():
        return forward(*arguments, **options)


class Service:
    """What the modules of one `attach` share: a client, and any pinned version."""

    def __init__(self, client: Client, version: int | None) -> None:
        self._client, self._pinned = client, version
        self.first = client.model(version)
        self.model = lru_cache(maxsize=4)(client.model)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def start(
        self, batch: JaggedBatch, tables: Sequence[str]
    ) -> Callable[[], tuple[Pooled, Model]]:
        """Send a lookup. The function that is returned waits for it, and describes its version."""
        future = self._client._start_lookup(batch, tables=tables, version=self._wanted())

        def wait() -> tuple[Pooled, Model]:
            pooled = future.result()
            # It may have been sent before the pass had a version, and a swap came in between.
            if (wanted := self._wanted()) not in (None, pooled.version):
                pooled = self._client.lookup(batch, tables=tables, version=wanted)
            if (versions := _pass.get()) is not None:
                versions.setdefault(self.first.id, pooled.version)
            is_first = pooled.version == self.first.version
            return pooled, self.first if is_first else self.model(pooled.version)

        return wait

    def _wanted(self) -> int | None:
        return (_pass.get() or {}).get(self.first.id) if self._pinned is None else self._pinned
