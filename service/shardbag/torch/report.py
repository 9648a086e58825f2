"""What `export` or `attach` moved to the service, and what stays in the model's memory."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from shardbag.base.sizes import format_bytes
from shardbag.model.schema import Table
from shardbag.torch.collection import Collection, is_sharded
from shardbag.torch.finding import excluded_modules
from shardbag.torch.overrides import rows_attribute

log = logging.getLogger("shardbag.torch")

_EXCLUDED = "it is excluded"
# How far to look into a module's other attributes, which may hold a whole vocabulary.
_MAX_DEPTH, _MAX_ITEMS = 3, 4096


class MovedModule(NamedTuple):
    """A module whose tables are served, under these names."""

    path: str
    tables: list[str]
    bytes_freed: int
    notes: list[str]


class LeftModule(NamedTuple):
    """A module whose tensors stay in memory once the model is attached."""

    path: str
    nbytes: int
    reason: str


@dataclass(frozen=True)
class MoveReport:
    """The outcome of one `export` or `attach`. `export` counts what attaching would free."""

    action: Literal["export", "attach"]
    moved: list[MovedModule]
    left: list[LeftModule]

    @property
    def bytes_freed(self) -> int:
        return sum(module.bytes_freed for module in self.moved)

    def __str__(self) -> str:
        count = sum(len(module.tables) for module in self.moved)
        tables, size = f"{count} table{'s' * (count != 1)}", format_bytes(self.bytes_freed)
        lines = [
            f"Exported {tables}. Attaching this model frees {size}."
            if self.action == "export"
            else f"Attached {tables}, which freed {size}."
        ]
        for path, names, freed, notes in self.moved:
            lines.append(f"  moved {_named(path)}, {format_bytes(freed)}: {', '.join(names)}")
            lines += [f"    {note}" for note in notes]
        return "\n".join(lines + [f"  {_left_line(module)}" for module in self.left])


def make_report(
    action: Literal["export", "attach"],
    model: nn.Module,
    served: Sequence[tuple[Collection, Sequence[Table]]],
    exclude: Sequence[str],
) -> MoveReport:
    """Call it before any module is swapped. `served` has each module's tables, as served."""
    holders = dict(_other_tensors(model, [collection for collection, _ in served]))
    moved, left, counted = [], [], set[tuple[int, int]]()
    for collection, tables in served:
        # A sharded module's tensors are views of its kernels', and cannot be tied.
        held_elsewhere = {} if is_sharded(collection.module) else holders
        tensors = collection.tensors()
        tied = [each for each in tensors if _storage(each) in held_elsewhere]
        freed = _count([each for each in tensors if _storage(each) not in held_elsewhere], counted)
        names = [table.name for table in tables]
        moved.append(MovedModule(collection.path, names, freed, list(_notes(collection, tables))))
        if tied:
            others = ", ".join(sorted({repr(holders[_storage(each)]) for each in tied}))
            reason = f"its rows are tied to {others}, where they stay as they are now"
            left.append(LeftModule(collection.path, _count(tied, set()), reason))
    for path, module in excluded_modules(model, exclude).items():
        size = _count(_tensors_in(module), set())
        left.append(LeftModule(path, size, _EXCLUDED))
    return MoveReport(action, moved, left)


def deliver(report: MoveReport, receive: Callable[[MoveReport], object] | None) -> None:
    """What the caller did not ask to be left is a warning, which Python shows by default."""
    log.info("%s", report)
    if receive is not None:
        receive(report)
        return
    if tied := [module for module in report.left if module.reason != _EXCLUDED]:
        more = f"; and {len(tied) - 1} more, which report=print lists" * (len(tied) > 1)
        log.warning("%s %s%s", report.action, _left_line(tied[0]), more)


def _left_line(module: LeftModule) -> str:
    return f"left {_named(module.path)} in memory, {format_bytes(module.nbytes)}: {module.reason}"


def _named(path: str) -> str:
    return repr(path) if path else "the model"


def _notes(collection: Collection, served: Sequence[Table]) -> Iterator[str]:
    if collection.subclass is not None:
        name = type(collection.subclass).__name__
        yield f"The forward of {name} stays in the model. The service gives the plain rows."
    if collection.is_pooled and collection.padding_idx is not None:
        yield f"Other callers than attach must leave the padding id {collection.padding_idx} out."
    for own, table in zip(collection.tables, served, strict=True):
        if table.keyed:
            yield f"Table {table.name!r} is keyed, so the module's ids are its keys."
        elif table.num_embeddings != own.num_embeddings:
            yield (
                f"Table {table.name!r} is served with {table.num_embeddings} rows. "
                f"The module has {own.num_embeddings}."
            )


def _other_tensors(model: nn.Module, collections: list[Collection]) -> Iterator[tuple[int, str]]:
    """The storage and the name of each tensor that the model keeps when these are swapped."""
    swapped = {inner for each in collections for inner in each.module.modules()}
    emptied = {each.subclass: rows_attribute(type(each.module)) for each in collections}
    seen = {id(module) for module in model.modules() if module not in swapped}

    def find(name: str, value: Any, depth: int) -> Iterator[tuple[int, str]]:
        """Also in plain lists and objects, such as the feature descriptions of some libraries."""
        if isinstance(value, Tensor):
            yield _storage(value), name.removeprefix(".")
        elif isinstance(value, nn.Module):
            for tensor in () if id(value) in seen else _tensors_in(value):
                yield from find(name, tensor, depth)
        elif depth and id(value) not in seen and not callable(value):
            seen.add(id(value))
            for step, part in _parts(value):
                yield from find(name + step, part, depth - 1)

    for path, module in model.named_modules():
        if module not in swapped:
            for name, value in (module._parameters | module._buffers | vars(module)).items():
                if name not in ("_parameters", "_buffers", "_modules", emptied.get(module)):
                    yield from find(f"{path}.{name}", value, _MAX_DEPTH)


def _tensors_in(module: nn.Module) -> Iterator[Tensor]:
    """Not through `parameters()`, which TorchRec's and FBGEMM's modules override."""
    for inner in module.modules():
        held = (inner._parameters | inner._buffers).values()
        yield from (tensor for tensor in held if tensor is not None and not is_lazy(tensor))


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return ((f"[{key!r}]", part) for key, part in islice(items, _MAX_ITEMS))
    attributes = {} if inspect.ismodule(value) else getattr(value, "__dict__", {})
    return ((f".{name}", part) for name, part in attributes.items())


def _storage(tensor: Tensor) -> int:
    """Distributed and sparse tensors have no plain storage, so they are known as objects."""
    return int(tensor.untyped_storage()._cdata) if _is_plain(tensor) else id(tensor)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def _count(tensors: Iterable[Tensor], counted: set[tuple[int, int]]) -> int:
    """The bytes of those that have not been counted yet. The meta device holds none."""
    total = 0
    for tensor in tensors:
        place = _storage(tensor), int(tensor.storage_offset()) if _is_plain(tensor) else 0
        if place not in counted and not tensor.is_meta:
            counted.add(place)
            total += tensor.numel() * tensor.element_size()
    return total
