"""Finds a model's embedding modules, and names their tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from shardbag.base.errors import InvalidModel
from shardbag.model.schema import Schema, Table
from shardbag.torch.collection import Collection, describe, lineage
from shardbag.torch.remote.module import Remote
from shardbag.torch.remote.subclass import ServedSubclass

# Wrappers add nothing to a path, so that a table has one name in training and in serving.
_WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel",
    "torch.nn.parallel.data_parallel.DataParallel",
    "torch.nn.parallel.distributed.DistributedDataParallel",
    "torchrec.distributed.model_parallel.DistributedModelParallel",
}


class Place(NamedTuple):
    """A module is the attribute `name` of the last of `ancestors`. The model itself has none."""

    ancestors: tuple[nn.Module, ...]
    name: str


@dataclass(frozen=True)
class Found:
    """An embedding module, or the remote one that took its place, and everywhere it is used."""

    what: Collection | Remote
    places: list[Place]


class Named(NamedTuple):
    """A table of the model. `name` is the one that it is exported under."""

    name: str
    full_name: str
    table: Table


def find_modules(model: nn.Module, exclude: Sequence[str]) -> list[Found]:
    if not isinstance(model, nn.Module):
        raise InvalidModel(
            f"the model must be a torch.nn.Module, not {type(model).__name__}; "
            "for a checkpoint, use `shardbag import`"
        )
    if isinstance(exclude, str):
        raise InvalidModel(f"exclude must be a list of module paths, such as [{exclude!r}]")
    found: dict[nn.Module, Found] = {}
    excluded: set[str] = set()

    def visit(path: str, module: nn.Module, place: Place) -> None:
        if path in exclude:
            excluded.add(path)
        elif module in found:
            found[module].places.append(place)
        else:
            what = _what_is(path, module)
            if what is not None:
                found[module] = Found(what, [place])
            for child_path, name, child in _children(path, module):
                if what is None or _is_added_by_subclass(what, name):
                    visit(child_path, child, Place((*place.ancestors, module), name))

    visit("", model, Place((), ""))
    for path in exclude:
        if path not in excluded and not _is_within(path, excluded):
            raise InvalidModel(
                f"exclude names {path!r}, which is not a module that can be left out; "
                f"the embedding modules are {[each.what.path for each in found.values()]}"
            )
    return list(found.values())


def _what_is(path: str, module: nn.Module) -> Collection | Remote | None:
    if isinstance(module, Remote):
        return module
    return None if isinstance(module, ServedSubclass) else describe(path, module)


def _is_added_by_subclass(what: Collection | Remote, child: str) -> bool:
    if isinstance(what, Remote) or what.subclass is None:
        return False
    return child not in what.module._modules


def find_collections(model: nn.Module, exclude: Sequence[str]) -> list[Collection]:
    """For reading rows, so the model must still have them."""
    collections = []
    for found in find_modules(model, exclude):
        if isinstance(found.what, Remote):
            raise InvalidModel(f"{found.what.path or 'the model'!r} is attached, so it has no rows")
        collections.append(found.what)
    if not collections:
        raise InvalidModel(f"this {type(model).__name__} has no embedding modules")
    return collections


def name_tables(owners: Sequence[Collection | Remote]) -> list[list[Named]]:
    """A table keeps its own name, with its module's path in front if another has that name too."""
    counts = Counter(table.name for owner in owners for table in owner.tables)

    def named(owner: Collection | Remote, table: Table) -> Named:
        full = table.name if owner.is_plain or not owner.path else f"{owner.path}.{table.name}"
        return Named(table.name if counts[table.name] == 1 else full, full, table)

    return [[named(owner, table) for table in owner.tables] for owner in owners]


def match_names(
    modules: Sequence[Sequence[Named]], schema: Schema, exclude: Sequence[str], where: str
) -> list[list[str]]:
    """What `schema` calls each module's tables."""

    def name_of(named: Named) -> str:
        return named.full_name if named.full_name in schema.by_name else named.name

    claimed = {name_of(named) for tables in modules for named in tables}
    others = [name for name in schema.by_name if name not in claimed]
    for named in (named for tables in modules for named in tables):
        # In a part of the exported model paths are shorter, and may be those of another part.
        for other in others:
            if other.endswith(f".{named.full_name}") and not _is_within(other, exclude):
                raise InvalidModel(
                    f"table {named.full_name!r} may be {other!r} of {where}; "
                    "pass the whole model that was exported, not a part of it"
                )
    return [[name_of(named) for named in tables] for tables in modules]


def excluded_modules(model: nn.Module, exclude: Sequence[str]) -> dict[str, nn.Module]:
    def visit(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if path in exclude:
            yield path, module
        elif not path or any(each.startswith(f"{path}.") for each in exclude):
            for child_path, _, child in _children(path, module):
                yield from visit(child_path, child)

    return dict(visit("", model))


def _is_within(path: str, parents: Sequence[str] | set[str]) -> bool:
    return any(path == parent or path.startswith(f"{parent}.") for parent in parents)


def _children(path: str, module: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    is_wrapper = not _WRAPPERS.isdisjoint(lineage(module))
    # named_children() would hide the second place of a module that is used twice.
    for name, child in module._modules.items():
        if child is not None:
            yield path if is_wrapper else f"{path}.{name}".removeprefix("."), name, child
