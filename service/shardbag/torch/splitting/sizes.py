"""The sizes of inputs for which a traced graph is right."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from shardbag.base.errors import InvalidModel, InvalidRequest

_ANY_SIZE = ValueRanges(2, 2**62)
_BATCH_SIZES = (*range(2, 66), *(2**power + odd for power in range(7, 15) for odd in (0, 1)))


class InputSizes:
    """Each size of each flat input is an int, or an expression in symbols that inputs share.

    The tracer assumes that a free size is at least 2, so `SizeUses` looks after 0 and 1.
    """

    def __init__(
        self,
        traced: Sequence[Any],
        names: Sequence[str],
        is_jagged: Sequence[bool],
        fixed_at: Sequence[str],
    ) -> None:
        self.shapes = [[expression_of(size) for size in each.shape] for each in traced]
        self.dtypes, self._names = [each.dtype for each in traced], names
        self.example = {
            expression_of(size): size.node.hint
            for each in traced
            for size in each.shape
            if isinstance(size, torch.SymInt)
        }
        """The example's value of each free size."""
        firsts = Counter(
            shape[0]
            for shape, jagged in zip(self.shapes, is_jagged, strict=True)
            if shape and not jagged and getattr(shape[0], "is_Symbol", False)
        )
        if not firsts:
            raise InvalidModel(
                f"its batch size would be fixed at {fixed_at[0]}, which makes a Python int of a "
                "size; write x.size(0) for len(x), and use no loop or NumPy over the batch"
                if fixed_at
                else "its batch size would be fixed. Give an example with at least 2 samples, and "
                "see that the model does not loop over the batch"
            )
        [(self.batch, _)] = firsts.most_common(1)
        self.symbols = {self.batch: "batch"}
        for name, shape in zip(names, self.shapes, strict=True):
            for axis, size in enumerate(shape):
                if getattr(size, "is_Symbol", False):
                    self.symbols.setdefault(size, f"{name}_dim{axis}")

        environment = traced[0].fake_mode.shape_env
        ranges = dict.fromkeys(self.symbols, _ANY_SIZE)
        self.conditions: dict[Any, Any] = {}
        """What the model's code took to be true of the sizes, and where it did so."""
        for guard in environment.guards:
            condition = environment.replace(guard.expr)
            is_ours = condition.free_symbols <= self.symbols.keys()
            if is_ours and not bound_sympy(condition, ranges).lower:
                self.conditions.setdefault(condition, str(guard.sloc))
        self._axes = {
            size: _axis_for(size, environment.bound_sympy(size))
            for size in self.example
            if not isinstance(size, int)
        }

    def check_batch_is_free(self) -> None:
        for condition, place in self.conditions.items():
            if condition.free_symbols == {self.batch} and not all(
                condition.xreplace({self.batch: size}) for size in _BATCH_SIZES
            ):
                raise InvalidModel(
                    f"it branches in Python on the batch size ({self.say(condition)}), at {place}"
                )

    def say(self, expression: Any) -> Any:
        """An int as it is, and anything else as text, with our names for its symbols."""
        if isinstance(expression, int):
            return expression
        named = {
            each: type(each)(self.symbols.get(each, str(each))) for each in expression.free_symbols
        }
        return str(expression.xreplace(named))

    def factors_of(self, place: int) -> list[Any]:
        """If the first size is a product, as for flattened ids: its factors, the batch first.

        The dense half takes such an input with an axis for each. Otherwise an export would not
        know that the size is a product, and would rule out a factor of 1.
        """
        size: Any = next(iter(self.shapes[place]), 0)
        if not getattr(size, "is_Mul", False) or not self.symbols.keys() >= set(size.args):
            return []
        return [symbol for symbol in self.symbols if symbol in size.args]

    def dense_shape(self, place: int) -> list[Any]:
        shape, factors = self.shapes[place], self.factors_of(place)
        return [*factors, *shape[1:]] if factors else shape

    def dynamic_axes(self, place: int) -> dict[int, Any]:
        return {
            n: self._axes[size]
            for n, size in enumerate(self.dense_shape(place))
            if size in self._axes
        }

    def fit(self, place: int, tensor: Tensor, known: dict[Any, int], is_lengths: bool) -> Tensor:
        """Refuse a tensor that the graph is not for. `known` gains the sizes that it shows."""
        shape, dtype = self.shapes[place], self.dtypes[place]
        is_right = len(shape) == tensor.dim() and all(
            actual == (size if isinstance(size, int) else known.setdefault(size, actual))
            for size, actual in zip(shape, tensor.shape, strict=True)
        )
        if not is_right:
            wanted = [known.get(size, self.say(size)) for size in shape]
            raise InvalidRequest(
                f"{self._names[place]} has shape {list(tensor.shape)}, but the halves need "
                f"{wanted}. A size is fixed if it was 0 or 1 in the example, or if a layer, such "
                "as a GRU, fixes it"
            )
        # Lengths come in either width. Arithmetic on ids may overflow in one and not in the other.
        if tensor.dtype != dtype and not is_lengths:
            raise InvalidRequest(
                f"{self._names[place]} is {tensor.dtype}, but was {dtype} in the example"
            )
        return tensor.to(dtype).contiguous()

    def check_conditions(self, known: Mapping[Any, int]) -> None:
        for size, actual in known.items():
            parts = {each: known.get(each) for each in size.free_symbols}
            if not size.is_Symbol and None not in parts.values() and size.xreplace(parts) != actual:
                raise InvalidRequest(f"the halves need a size of {self.say(size)}, not {actual}")
        for condition, place in self.conditions.items():
            if condition.free_symbols <= known.keys():
                sizes = {each: known[each] for each in condition.free_symbols}
                least = {each: max(size, 2) for each, size in sizes.items()}
                if not condition.xreplace(sizes) and not condition.xreplace(least):
                    given = {self.say(each): size for each, size in sizes.items()}
                    raise InvalidRequest(
                        f"the halves are right only if {self.say(condition)}, which was "
                        f"assumed at {place}; here the sizes are {given}"
                    )


def _axis_for(size: Any, bounds: Any) -> Any:
    least = int(bounds.lower) if size.is_Symbol and bounds.lower > 2 else None
    most = int(bounds.upper) if size.is_Symbol and bounds.upper.is_Integer else None
    return Dim.DYNAMIC(min=least, max=most)


def expression_of(size: int | torch.SymInt) -> Any:
    """A fixed size as an int, and a free one as a SymPy expression."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(expression) if isinstance(expression, int) or expression.is_number else expression
