"""Lookups of remote modules, kept to one version for the length of a forward pass."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial, update_wrapper
from typing import Any, Self

from torch import nn

from shardbag.base.errors import NotFound
from shardbag.client.background import BackgroundCall
from shardbag.client.sync_client import Client
from shardbag.model.model import Model
from shardbag.request.batch import JaggedBatch
from shardbag.request.pooled import Pooled
from shardbag.request.request import Selector
from shardbag.torch.remote.tracing import leave_graph

# Inside a pass: the version that each model answered with first, by name, id and line.
_pass: ContextVar[dict[tuple[str, str, str], Model] | None] = ContextVar(
    "shardbag_pass", default=None
)

_MAX_KNOWN_VERSIONS = 4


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
    if getattr(forward, "__func__", None) is nn.Module.forward:  # A container, such as a list.
        return
    # A wrapper around this one takes over its attributes, the mark among them.
    if not getattr(forward, "is_one_pass", False):
        module.forward = update_wrapper(partial(_in_one_pass, forward), forward)
        vars(module.forward)["is_one_pass"] = True


def _in_one_pass(forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    leave_graph("")
    with one_version():
        return forward(*arguments, **options)


class Service:
    """What the modules of one `attach` share: a client, a model, and any pinned version or line."""

    def __init__(self, client: Client, selector: Selector) -> None:
        self._client = client
        self._name, version, self._base = selector
        self.first = client.model(version, model=self._name, base=self._base)
        self._pinned = None if version is None else self.first
        self._line_uid = "" if self._base is None else self.first.line_uid
        self._key = self.first.name, self.first.id, self._line_uid
        self._known = [self.first]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy has a client of its own. Descriptions of versions never change."""
        twin = copy.copy(self)
        twin._client = copy.deepcopy(self._client, memo)
        return twin

    def start(
        self, batch: JaggedBatch | list[JaggedBatch], tables: Sequence[str]
    ) -> Callable[[], tuple[Pooled, Model]]:
        """Send a lookup. The function that is returned waits for it, and describes its version."""

        def send(version: int | None) -> BackgroundCall[Pooled]:
            selector = self._name, version, self._base if version is None else None
            return self._client._start_lookup(batch, selector, tables)

        number = self.version_in_use()
        unread = [send(number)]

        @cache
        def reply() -> Pooled:
            # A call gives its outcome once, so a wait after a failed one asks again.
            return (unread.pop() if unread else send(number)).result()

        def wait() -> tuple[Pooled, Model]:
            pooled = reply()
            # It may have been sent before the pass had a version, and a swap came in between.
            if (wanted := self._wanted()) and not _is_from(pooled, wanted):
                pooled = send(wanted.version).result()
            model = wanted or self._describe(pooled)
            if not _is_from(pooled, model) or self._line_uid not in ("", model.line_uid):
                raise NotFound(
                    f"version {model.version} of {model.name!r} was deleted while in use, and "
                    "another has taken its number; attach again, with the dense layers that fit it"
                )
            if (versions := _pass.get()) is not None:
                versions.setdefault(self._key, model)
            return pooled, model

        return wait

    def version_in_use(self) -> int | None:
        """The pinned version, or the one that has answered in this pass."""
        return wanted.version if (wanted := self._wanted()) else None

    def _wanted(self) -> Model | None:
        return self._pinned or (_pass.get() or {}).get(self._key)

    def _describe(self, pooled: Pooled) -> Model:
        for model in self._known:
            if _is_from(pooled, model):
                return model
        model = self._client.model(pooled.version, model=self._name)
        self._known = [model, *self._known][:_MAX_KNOWN_VERSIONS]
        return model


def _is_from(pooled: Pooled, model: Model) -> bool:
    """A deleted version leaves its number to the next. Only older routers send no uid."""
    return pooled.version == model.version and pooled._version_uid in ("", model.version_uid)
