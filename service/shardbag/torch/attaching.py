"""`attach`: swaps a model's embedding modules for ones that ask the service."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from shardbag.base.errors import InvalidModel
from shardbag.client.sync_client import Client
from shardbag.request.request import Selector
from shardbag.torch.collection import Collection, is_sharded, label, lineage
from shardbag.torch.example import as_arguments
from shardbag.torch.finding import find_modules, match_names, name_tables
from shardbag.torch.prefetch.prefetcher import prefetch_like
from shardbag.torch.probe import check_lookup, dropped_hooks
from shardbag.torch.remote.module import Remote
from shardbag.torch.remote.plain import RemoteEmbedding, RemoteEmbeddingBag
from shardbag.torch.remote.service import Service, make_one_pass
from shardbag.torch.remote.subclass import serve_subclass
from shardbag.torch.remote.torchrec import RemoteEmbeddingBagCollection, RemoteEmbeddingCollection
from shardbag.torch.report import MoveReport, deliver, make_report
from shardbag.torch.subclass_probe import check_subclass


def attach(
    module: nn.Module | None = None,
    /,
    address: str | Sequence[str] | Client | None = None,
    *,
    model: str | nn.Module | None = None,
    version: int | None = None,
    base: int | None = None,
    exclude: Sequence[str] = (),
    example: Any = None,
    report: Callable[[MoveReport], object] | None = None,
) -> nn.Module:
    """Swap the model's embedding modules for remote ones, in place, and return the model.

    If the model is itself one embedding module, use the module that is returned.
    If any served table differs from the model's, nothing is swapped. Attach again to move to
    another address or version.

    `address` is a router's, or a `Client` with options of your own. `model` names one of a
    root's models. With `base`, the version that the dense layers were exported with, each forward
    pass uses the newest version of that line. With `version` it uses exactly that one, and with
    neither the newest of all. `exclude` lists the paths of modules that stay local.

    `example` is a tuple of arguments for the model, which is run on them once. A forward pass
    then makes one call for the lookups of all its modules. `report`, such as `print`, is given
    what was moved and what was left.
    """
    if module is None and isinstance(model, nn.Module):  # Called as attach(model=module, ...).
        module, model = model, None
    if module is None or address is None or isinstance(model, nn.Module):
        raise TypeError("attach takes one module and an address; model= is a served model's name")
    return _attach(module, address, (model, version, base), exclude, example, report)


def _attach(
    model: nn.Module,
    address: str | Sequence[str] | Client,
    selector: Selector,
    exclude: Sequence[str],
    example: Any,
    report: Callable[[MoveReport], object] | None,
) -> nn.Module:
    found = find_modules(model, exclude)
    remotes = [_stand_in(each.what) for each in found]
    _bind([remote for remote in remotes if remote.tables], address, selector, exclude)
    served = {
        each.what.path: remote.binding.tables
        for each, remote in zip(found, remotes, strict=True)
        if remote.binding
    }
    local = [each.what for each in found if isinstance(each.what, Collection)]
    summary = make_report(
        "attach", model, [(each, served.get(each.path, [])) for each in local], exclude
    )

    for each, remote in zip(found, remotes, strict=True):
        if isinstance(each.what, Collection) and each.what.subclass is not None:
            serve_subclass(each.what, each.what.subclass, remote)
            make_one_pass(each.what.subclass)
        elif each.places[0].ancestors:
            for ancestors, name in each.places:
                _swap(ancestors[-1], name, remote)
            if isinstance(each.what, Collection):
                _rebind_methods(model, each.what.module, remote)
        else:
            model = remote
        # Every ancestor, since a caller may run one tower of a model alone.
        for ancestors, _ in each.places:
            for ancestor in ancestors:
                make_one_pass(ancestor)
    deliver(summary, report)
    if example is not None:
        prefetch_like(model, as_arguments(example))
    return model


def _bind(
    remotes: list[Remote],
    address: str | Sequence[str] | Client,
    selector: Selector,
    exclude: Sequence[str],
) -> None:
    """Binds all of them, or none."""
    if not remotes:
        return
    service = Service(address if isinstance(address, Client) else Client(address), selector)
    served = service.first
    names = match_names(name_tables(remotes), served.schema, exclude, repr(served.name))
    bindings = [
        remote.bind(service, served, each) for remote, each in zip(remotes, names, strict=True)
    ]
    for remote, binding in zip(remotes, bindings, strict=True):
        remote.binding = binding


def _swap(parent: Any, name: str, remote: Remote) -> None:
    setattr(parent, name, remote)
    # The wrapper that torch.compile returns would go on calling the module that it was given.
    if "torch._dynamo.eval_frame.OptimizedModule" in lineage(parent):
        parent._initialize()


def _rebind_methods(model: nn.Module, original: nn.Module, remote: Remote) -> None:
    """After `self.embed = self.words.forward`, `embed` would go on reading the local rows."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if inspect.ismethod(value) and value.__self__ is original:
                vars(module)[name] = getattr(remote, value.__name__, value)


def _stand_in(what: Collection | Remote) -> Remote:
    if isinstance(what, Remote):
        return what
    if is_sharded(what.module):
        raise InvalidModel(
            f"{label(what.path, what.module)} is sharded for training; attach a model that is "
            "not, with its tables on the meta device"
        )
    if hooks := dropped_hooks(what):
        check_lookup(what)
        if not what.is_plain:
            warnings.warn(
                f"once attached, {label(what.path, what.module)} has no inner modules, so these "
                f"will not run on them: {', '.join(hooks):.500}",
                RuntimeWarning,
                stacklevel=1,
            )
    check_subclass(what)
    if what.is_plain:
        return RemoteEmbeddingBag(what) if what.is_pooled else RemoteEmbedding(what)
    return RemoteEmbeddingBagCollection(what) if what.is_pooled else RemoteEmbeddingCollection(what)
