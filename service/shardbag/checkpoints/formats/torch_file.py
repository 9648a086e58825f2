"""Finds the tensors in a file from `torch.save`, without running any of it. Needs no torch."""

from pathlib import Path
from typing import Any

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.formats.per_rank import RankFile, Sharded, sharded_from
from shardbag.checkpoints.formats.pickles import NeedsTrust, StandIn, attributes
from shardbag.checkpoints.formats.torch_archive import explaining_damage, load
from shardbag.checkpoints.formats.torch_tensors import NOT_A_TENSOR, tensor_from
from shardbag.checkpoints.tensors import SourceFile, Tensor, unreadable

_SEARCHED = (StandIn, dict, list, tuple)
# A search may take steps in proportion to the file's size. A step is a character of a name.
_STEPS_PER_BYTE = 256
_STEPS_PER_VISIT = 256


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
    with explaining_damage(source.path):
        content = load(source)
        _refuse_model_parallel(source.path, content)
        search = _Search(source)
        if isinstance(content, _SEARCHED):
            search.visit(content, ())
    return RankFile(source.path, search.tensors)


class _Search:
    """Finds the tensors in nested containers, of which a pickle may use one in many places."""

    def __init__(self, source: SourceFile) -> None:
        self.tensors: dict[str, Tensor | Sharded] = {}
        self._path, self._steps_left = source.path, 2**18 + _STEPS_PER_BYTE * source.size
        self._without_tensors: set[tuple[int, bool]] = set()

    def visit(self, value: Any, path: tuple[str, ...]) -> None:
        if isinstance(value, StandIn) and value.items:  # a subclass of dict or list
            value = value.items
        self._steps_left -= _STEPS_PER_VISIT + len(path) + sum(map(len, path))
        if self._steps_left < 0:
            raise ValueError("it repeats its values far more often than a checkpoint does")
        if not isinstance(value, StandIn):
            self._visit_items(value, path)
        elif "_modules" not in attributes(value):
            self._add(".".join(path) or "weight", value)
        # Lightning keeps the constructor's arguments, modules too, beside the real state dict.
        elif "hyper_parameters" not in path:
            raise NeedsTrust(value.origin)

    def _visit_items(self, container: Any, path: tuple[str, ...]) -> None:
        place, before = (id(container), "hyper_parameters" in path), len(self.tensors)
        if place in self._without_tensors:
            return
        self._steps_left -= len(container)
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(item, _SEARCHED):
                self.visit(item, (*path, str(key)))
        if len(self.tensors) == before:
            self._without_tensors.add(place)

    def _add(self, name: str, value: StandIn) -> None:
        if found := _saved_tensor(name, value):
            if name in self.tensors:
                raise InvalidModel(f"{self._path} holds two tensors named {name!r}")
            self.tensors[name] = found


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
