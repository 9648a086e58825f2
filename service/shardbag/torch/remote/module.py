"""What all remote modules share: standing in for a module, and checking what answers for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from shardbag.base.errors import InvalidModel
from shardbag.model.model import Model
from shardbag.model.schema import Table
from shardbag.request.batch import JaggedBatch
from shardbag.request.pooled import Pooled
from shardbag.torch.checking import check_table
from shardbag.torch.collection import Collection
from shardbag.torch.overrides import user_hooks
from shardbag.torch.remote.service import Service
from shardbag.torch.remote.tracing import TracingError, refuse_tracing

_HOOK_OPTIONS = (
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
)


class Binding(NamedTuple):
    """A module's tables in one version, and the names there of its outputs, in its own order."""

    service: Service
    version_uid: str
    tables: list[Table]
    outputs: list[str]
    features: list[str]
    """The feature of each output."""


Reply = tuple[Pooled, list[str]]
"""A lookup's rows, and `Binding.outputs` for the version that gave them."""

Interceptor = Callable[["Remote", tuple[Any, ...]], Callable[[], Any]]
"""Starts a call of a module with these inputs. The function that it returns gives the result."""

interceptor: ContextVar[Interceptor | None] = ContextVar("shardbag_interceptor", default=None)


@contextmanager
def intercepting(start: Interceptor) -> Iterator[None]:
    """In this block, remote modules leave their calls to `start`."""
    token = interceptor.set(start)
    try:
        yield
    finally:
        interceptor.reset(token)


class ModuleLookup(NamedTuple):
    """One call of a remote module: the ids to send, and how to make its result from the reply."""

    module: "Remote"
    batch: JaggedBatch | None
    """None if the result has no values: for no tables, or on the meta device."""
    build: Callable[..., Any]
    """Takes the two parts of a `Reply`, or nothing if there is no batch."""

    def start(self) -> Callable[[], Any]:
        """Send it alone. The function that is returned gives the module's result."""
        if self.batch is None:
            return self.build
        wait = self.module.send(self.batch)
        return lambda: self.build(*wait())


class Remote(nn.Module):
    """Has no parameters, and keeps no reference to the rows of the module that it replaces."""

    _like: Tensor
    _needs_every_id = False

    def __init__(self, collection: Collection) -> None:
        super().__init__()
        original = collection.module
        self.path, self.tables = collection.path, collection.tables
        self.is_plain, self.training = collection.is_plain, original.training
        self.binding: Binding | None = None
        self._replaced_keys = set(original.state_dict())
        self._keep_hooks(original)
        # Follows `to()` and `half()` as the rows would have.
        like = next(collection.holder.parameters(), torch.empty(0))
        device = "cpu" if like.is_meta else like.device
        self.register_buffer("_like", torch.empty(0, dtype=like.dtype, device=device), False)

    def _keep_hooks(self, original: nn.Module) -> None:
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = getattr(original, name)
            kept = list(user_hooks(hooks))
            for key in (key for key, hook in hooks.items() if hook in kept):
                getattr(self, name)[key] = partial(_call_if_registered, hooks, key)
        for name in _HOOK_OPTIONS:
            getattr(self, name).update(getattr(original, name))
        # Hooks and callers may read settings that were put on the module, such as a scale.
        for name, value in vars(original).items():
            is_setting = isinstance(value, int | float | str | None) and not name.startswith("_")
            if is_setting and not hasattr(type(self), name):
                vars(self).setdefault(name, value)

    def __prepare_scriptable__(self) -> NoReturn:
        raise TracingError(self.path, "torch.jit.script")

    @property
    def device(self) -> torch.device:
        return self._like.device

    def bind(self, service: Service, model: Model, names: Sequence[str]) -> Binding:
        """Refuse a version whose tables of these names are not this module's."""
        where = f"version {model.version} of {model.name!r}"
        tables, outputs, all_features = [], [], list[str]()
        output_of = {(out.table.name, out.feature): out.name for out in model.schema.outputs}
        for own, name in zip(self.tables, names, strict=True):
            served = check_table(
                own, name, model.schema, where, is_plain=self.is_plain, only_reads=True
            )
            if self._needs_every_id and (served.drops_ids or own.id_policy.has_id_map):
                setting = f"ids: {own.ids if served.keyed else served.ids}"
                setting = "unknown: skip" if served.keyed and served.drops_ids else setting
                raise InvalidModel(
                    f"table {name!r} has {setting} in {where}, so its module cannot "
                    "pair each id with a row, as nn.Embedding and need_indices do"
                )
            tables.append(served)
            features = served.feature_names[:1] if self.is_plain else own.feature_names
            outputs += [output_of[name, feature] for feature in features]
            all_features += features
        return Binding(service, model.version_uid, tables, outputs, all_features)

    def prepare(self, *inputs: Any) -> ModuleLookup:
        """Check the inputs of one call, in the order of `forward`'s parameters."""
        raise NotImplementedError

    def _start(self, *inputs: Any) -> Callable[[], Any]:
        if (start := interceptor.get()) is not None:
            return start(self, inputs)
        return self.start_alone(inputs)

    def start_alone(self, inputs: tuple[Any, ...]) -> Callable[[], Any]:
        self.check_not_traced(inputs)
        return self.prepare(*inputs).start()

    def check_not_traced(self, inputs: tuple[Any, ...]) -> None:
        refuse_tracing(self.path, *inputs)

    def send(self, batch: JaggedBatch) -> Callable[[], Reply]:
        """Start a lookup. The function that is returned waits for its reply."""
        service = self.bound.service
        wait = service.start(batch, [table.name for table in self.bound.tables])

        def finish() -> Reply:
            pooled, model = wait()
            return pooled, self.binding_for(service, model).outputs

        return finish

    def binding_for(self, service: Service, model: Model) -> Binding:
        """Any new version may have other tables, so each is checked before it is believed."""
        binding = self.bound
        if binding.version_uid != model.version_uid or binding.service is not service:
            binding = self.bind(service, model, [table.name for table in binding.tables])
            if self.bound.service is service:
                self.binding = binding
        return binding

    @property
    def bound(self) -> Binding:
        assert self.binding is not None, "attach binds every module that has tables"
        return self.binding

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """A checkpoint loads with the replaced module's tensors, which are not read, or without."""
        unexpected_keys += [
            key
            for key in state_dict
            if key.startswith(prefix) and key.removeprefix(prefix) not in self._replaced_keys
        ]

    def extra_repr(self) -> str:
        return ", ".join(table.name for table in (self.binding or self).tables)


def _call_if_registered(hooks: dict[int, Any], key: int, *arguments: Any) -> Any:
    """A hook's handle removes it from the dict of the module that it was registered on."""
    return hooks[key](*arguments) if key in hooks else None


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    # NumPy has no bfloat16, and weights are sent as float32 anyway.
    if tensor.dtype is torch.int64 and tensor.is_cpu:  # The usual ids, at half the cost.
        return tensor.numpy()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def to_tensor(values: NDArray[Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    """A tensor that the caller may change in place."""
    if not values.flags.carray:
        values = values.copy()
    return torch.from_numpy(values).to(device, dtype)
