"""Names and describes the inputs of a dense half, for callers that feed it themselves."""

import keyword
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from shardbag.torch.splitting.calls import ModuleCall, ResultKind, ResultPart
from shardbag.torch.splitting.flat_model import ExampleRun


@dataclass(frozen=True)
class DenseInput:
    """One input of a dense half: an argument of the model, or rows from the service."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    """Sizes with the same name are equal."""
    kind: Literal["argument"] | ResultKind
    arguments: tuple[str, ...]
    """The argument that it is, or those that have its ids, offsets and weights."""
    module: str | None = None
    call: int | None = None
    """Which call of the module gives it, from 1."""
    stage: int | None = None
    """1 if its ids need no rows, 2 if they need rows of stage 1, and so on."""
    ids_are_computed: bool = False
    """The model works the ids out, so a caller must do the same. `arguments` is then empty."""
    tables: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    """The names in a reply. Pooled outputs lie side by side, in this order."""
    padding_idx: int | None = None
    """An id that must be left out of the bags."""


def served_names(call: ModuleCall, part: ResultPart) -> dict[str, Any]:
    """The `tables`, `features` and `outputs` of one tensor of a result, with one entry each."""
    module = call.module
    if not module.tables:
        return {}
    bound = module.bound
    tables = [
        served.name
        for own, served in zip(module.tables, bound.tables, strict=True)
        for _ in own.feature_names
    ]
    chosen = slice(None) if part.output is None else slice(part.output, part.output + 1)
    names = {"tables": tables, "features": bound.features, "outputs": bound.outputs}
    return {field: tuple(each[chosen]) for field, each in names.items()}


def input_names(run: ExampleRun) -> list[str]:
    """A distinct identifier for each of `ExampleRun.flat_inputs`."""
    texts = [run.layout.name_of(*each) for each in run.layout.tensors]
    for call, part, _ in run.results:
        words = [call.module.path or "embedding"]
        if call.number > 1:
            words.append(f"call{call.number}")
        if part.output is not None:
            words += [list(call.result)[part.output], part.kind.removeprefix("sequence_")]
        texts.append(" ".join(words))
    return _distinct(map(_identifier, texts))


def _identifier(text: str) -> str:
    """In lower case, since torch.export would make it so."""
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    is_taken = keyword.iskeyword(name) or name in ("self", "torch", "device", "inf", "nan")
    return f"input_{name}" if is_taken or not name[:1].isalpha() else name


def _distinct(names: Iterable[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        candidate, count = name, 1
        while candidate in taken:
            count += 1
            candidate = f"{name}_{count}"
        taken[candidate] = None
    return list(taken)
