"""Finds the tensors in a file from `torch.save`, without running any of it. Needs no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardbag.checkpoints.per_rank import RankFile, sharded_from
from shardbag.checkpoints.pickles import NeedsTrust, StandIn, attributes
from shardbag.checkpoints.tensors import SourceFile
from shardbag.checkpoints.torch_archive import explaining_damage, load
from shardbag.checkpoints.torch_tensors import tensor_from
from shardbag.core.errors import InvalidModel


def read_torch(path: Path, trust_pickle: bool) -> RankFile:
    """A model that is not sharded is the one file of a single rank."""
    try:
        return _read(SourceFile(path))
    except NeedsTrust as needed:
        if not trust_pickle:
            raise InvalidModel(
                f"{path} holds a pickled Python object ({needed}), and loading that could run "
                "code; save only the tensors, with `torch.save(model.state_dict(), path)`, "
                "or pass --trust-pickle if you trust whoever made the file"
            ) from None
    try:
        from shardbag.checkpoints.trusted import as_state_dict
    except ImportError as error:
        raise InvalidModel(
            f"loading the objects in {path} needs torch ({error}); install the cpu extra"
        ) from error
    return _read(as_state_dict(path))


def _read(source: SourceFile) -> RankFile:
    saved = RankFile(source.path, {})
    with explaining_damage(source.path):
        for name, value in _leaves(load(source), ()):
            if found := sharded_from(name, value) or tensor_from(name, value):
                if name in saved.tensors:
                    raise InvalidModel(f"{source.path} holds two tensors named {name!r}")
                saved.tensors[name] = found
    return saved


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, StandIn) and value.items:  # a subclass of dict or list
        value = value.items
    if isinstance(value, dict | list | tuple):
        for key, item in dict(value).items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, str(key)))
    elif not isinstance(value, StandIn) or "_modules" not in attributes(value):
        yield ".".join(path) or "weight", value
    # Lightning keeps the constructor's arguments, modules too, beside the real state dict.
    elif "hyper_parameters" not in path:
        raise NeedsTrust(value.origin)
