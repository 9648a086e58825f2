"""What all remote modules share: standing in for a module, and checking what answers for it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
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
from shardbag.torch.remote.tracing import TracingError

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
        tables, outputs = [], []
        output_of = {(out.table.name, out.feature): out.name for out in model.schema.outputs}
        for own, name in zip(self.tables, names, strict=True):
            served = check_table(own, name, model.schema, where, is_plain=self.is_plain)
            policy = served.id_policy
            if self._needs_every_id and (policy.drops_ids or policy.mapped_by == "shard"):
                raise InvalidModel(
                    f"table {name!r} has ids: {served.ids} in {where}, so its module cannot "
                    "pair each id with a row, as nn.Embedding and need_indices do"
                )
            tables.append(served)
            features = served.feature_names[:1] if self.is_plain else own.feature_names
            outputs += [output_of[name, feature] for feature in features]
        return Binding(service, model.version_uid, tables, outputs)

    def _send(self, batch: JaggedBatch) -> Callable[[], tuple[Pooled, list[str]]]:
        """Start a lookup. The function that is returned gives its reply, and `Binding.outputs`."""
        service, names = self._bound.service, [table.name for table in self._bound.tables]
        wait = service.start(batch, names)

        def finish() -> tuple[Pooled, list[str]]:
            pooled, model = wait()
            # Any new version may have other tables, so each is checked before it is believed.
            binding = self._bound
            if binding.version_uid != model.version_uid or binding.service is not service:
                binding = self.bind(service, model, names)
                if self._bound.service is service:
                    self.binding = binding
            return pooled, binding.outputs

        return finish

    @property
    def _bound(self) -> Binding:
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
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def to_tensor(values: NDArray[Any], device: torch.device) -> Tensor:
    """A float32 tensor that the caller may change in place."""
    return torch.from_numpy(np.require(values, np.float32, ["C", "A", "W"])).to(device)
