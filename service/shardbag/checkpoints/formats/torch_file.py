"""Finds the tensors in a file from `torch.save`, without running any of it. Needs no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.formats.per_rank import RankFile, Sharded, sharded_from
from shardbag.checkpoints.formats.pickles import NeedsTrust, StandIn, attributes
from shardbag.checkpoints.formats.torch_archive import explaining_damage, load
from shardbag.checkpoints.formats.torch_tensors import NOT_A_TENSOR, tensor_from
from shardbag.checkpoints.tensors import SourceFile, Tensor, unreadable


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
        from shardbag.checkpoints.formats.trusted import as_state_dict
    except ImportError as error:
        raise InvalidModel(
            f"loading the objects in {path} needs torch ({error}); install the cpu extra"
        ) from error
    return _read(as_state_dict(path))


def _read(source: SourceFile) -> RankFile:
    saved = RankFile(source.path, {})
    with explaining_damage(source.path):
        content = load(source)
        _refuse_model_parallel(source.path, content)
        for name, value in _leaves(content, ()):
            if found := _saved_tensor(name, value):
                if name in saved.tensors:
                    raise InvalidModel(f"{source.path} holds two tensors named {name!r}")
                saved.tensors[name] = found
    return saved


def _refuse_model_parallel(path: Path, content: Any) -> None:
    """DeepSpeed saves each rank's slice of a tensor as if it were whole."""
    ranks = content.get("mp_world_size") if isinstance(content, dict) else None
    if isinstance(ranks, int) and ranks > 1:
        raise InvalidModel(
            f"{path} is from one of DeepSpeed's {ranks} model-parallel ranks, and does not show "
            "how its tensors were cut; merge the ranks' files, and save the whole state dict"
        )


def _saved_tensor(name: str, value: Any) -> Tensor | Sharded | None:
    if found := sharded_from(name, value) or tensor_from(name, value):
        return found
    # An object in a weight's place must not pass unseen, since it may be a table.
    if isinstance(value, StandIn) and name.endswith(".weight"):
        return unreadable(name, (), "", NOT_A_TENSOR)
    return None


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
