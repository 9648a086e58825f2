"""One call of a remote module, with its inputs and its result as flat tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from shardbag.base.errors import InvalidModel
from shardbag.torch.remote.keyed import as_kjt
from shardbag.torch.remote.module import Remote
from shardbag.torch.splitting.arguments import Path

ResultKind = Literal["pooled", "sequence_values", "sequence_lengths", "sequence_ids"]


class ResultPart(NamedTuple):
    """One tensor of a module's result. A sequence collection has some for each of its outputs."""

    kind: ResultKind
    output: int | None = None


class ModuleCall(NamedTuple):
    """A call that the example made. `number` counts the calls of one module, from 1."""

    module: Remote
    number: int
    result: Any

    def tensors_of(self, result: Any) -> dict[ResultPart, Tensor]:
        if isinstance(result, Tensor):
            if result.is_nested:
                raise InvalidModel(
                    f"{self.module.path!r} gets nested ids, which cannot be exported"
                )
            is_sequence = self.module.tables[0].pooling == "none"
            return {ResultPart("sequence_values" if is_sequence else "pooled"): result}
        if not isinstance(result, dict):
            return {ResultPart("pooled"): result.values()}
        tensors = {}
        for output, jagged in enumerate(result.values()):
            tensors[ResultPart("sequence_values", output)] = jagged.values()
            tensors[ResultPart("sequence_lengths", output)] = jagged.lengths()
            if jagged.weights_or_none() is not None:
                tensors[ResultPart("sequence_ids", output)] = jagged.weights()
        return tensors

    def result_from(self, tensors: Iterator[Tensor]) -> Any:
        """A result like the example's. It takes as many tensors as `tensors_of` gives."""
        if isinstance(self.result, Tensor):
            return next(tensors)
        from torchrec import JaggedTensor, KeyedTensor

        if not isinstance(self.result, dict):
            return KeyedTensor(self.result.keys(), self.result.length_per_key(), next(tensors))
        return {
            name: JaggedTensor(
                values=next(tensors),
                lengths=next(tensors),
                weights=None if jagged.weights_or_none() is None else next(tensors),
            )
            for name, jagged in self.result.items()
        }


class CallInputs(NamedTuple):
    """How to make a call's inputs. The numbers are places in the traced model's list of ids."""

    places: tuple[int | None, ...] = ()
    keys: tuple[str, ...] | None = None
    """Set if the places are the values, weights and lengths of a KJT that the model has built."""
    argument: Path | None = None
    """Set if the input is a KJT that the model was given, which is passed on as it comes."""

    def build(self, ids: dict[int, Tensor], leaves: dict[Path, Any]) -> Sequence[Any]:
        if self.argument is not None:
            return [leaves[self.argument]]
        tensors = [None if place is None else ids[place] for place in self.places]
        if self.keys is None:
            return tensors
        from torchrec import KeyedJaggedTensor

        return [KeyedJaggedTensor(list(self.keys), *tensors)]


def flatten_inputs(
    module: Remote, inputs: tuple[Any, ...], add: Callable[[Tensor], int]
) -> CallInputs:
    """`add` puts a tensor in the list of ids, and gives its place there."""
    keys = None
    if not module.is_plain:
        kjt = as_kjt(*inputs)
        if (origin := origin_of(kjt)) and origin.is_intact(kjt):
            return CallInputs(argument=origin.path)
        if kjt.variable_stride_per_key():
            raise InvalidModel(
                f"it builds a variable batch for {module.path!r}; pass that in instead"
            )
        keys, inputs = tuple(kjt.keys()), (kjt.values(), kjt.weights_or_none(), kjt.lengths())
    return CallInputs(tuple(None if each is None else add(each) for each in inputs), keys)


def origin_of(value: Any) -> Any:
    """The `KjtOrigin` of a `WatchedKjt`, and None for anything else."""
    return getattr(value, "_watch", None)
