"""The last step of a lookup: groups and stored rows become the arrays that the caller gets."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from shardbag import native
from shardbag.base.errors import InvalidRequest
from shardbag.model.schema import Dtype, row_bytes
from shardbag.request.pooled import Floats, Group, Pooled, SequenceOutput

# A smaller result is copied, so that it does not keep a whole frame in memory.
_WORTH_KEEPING = 2**18


def place_groups(groups: Sequence[Group], dims: tuple[int, ...], out: Floats) -> bool:
    """Write each group's outputs into their columns of `out`, which has room for all of `dims`.

    False if a value does not fit in fp16.
    """
    fits = True
    for outputs, _, values, stored in groups:
        dtype = stored or ("fp16" if values.itemsize == 2 else "fp32")
        spans = _spans(dims, tuple(outputs), dtype, stored is not None)
        fits &= native.place(values.view(np.uint8), dtype, spans, out)
    return fits


@lru_cache(maxsize=256)
def _spans(
    dims: tuple[int, ...], outputs: tuple[int, ...], dtype: Dtype, is_stored: bool
) -> NDArray[np.int64]:
    """For `native.place`. Neighbouring sums are one span."""
    columns, offset = list(accumulate(dims, initial=0)), 0
    spans: list[list[int]] = []
    for output in outputs:
        dim, column = dims[output], columns[output]
        if spans and not is_stored and spans[-1][2] + spans[-1][1] == column:
            spans[-1][1] += dim
        else:
            spans.append([offset, dim, column])
        offset += row_bytes(dtype, dim) if is_stored else dim * (2 if dtype == "fp16" else 4)
    return np.array(spans, np.int64).reshape(-1, 3)


def regroup(pooled: Pooled, groups: Sequence[Group], size: int) -> Group:
    """Groups of `size` bags as one group of values, with the outputs in model order."""
    if len(groups) == 1 and groups[0].stored is None:
        return groups[0]
    features = {o: name for g in groups for o, name in zip(g.outputs, g.features, strict=True)}
    outputs = sorted(features)
    position = {output: at for at, output in enumerate(outputs)}
    moved = [group._replace(outputs=[position[o] for o in group.outputs]) for group in groups]
    dims = tuple([pooled.dims[output] for output in outputs])
    values = np.empty((size, sum(dims)), pooled.values.dtype)
    if not place_groups(moved, dims, values):
        check_fits_fp16(values, [pooled.keys[output] for output in outputs], dims)
    return Group(outputs, [features[output] for output in outputs], values)


def unpack_sequences(pooled: Pooled) -> None:
    """Stored rows become values. Those that are stored as the caller wants them are not touched."""
    wanted = pooled.values.dtype
    for name, (dtype, dim) in (pooled._stored or {}).items():
        rows, lengths = pooled.sequences[name]
        if dtype == ("fp16" if wanted.itemsize == 2 else "fp32"):
            values = np.ascontiguousarray(rows.view(wanted)[:, :dim])
        else:
            values = np.empty((len(rows), dim), wanted)
            if not native.place(rows.view(np.uint8), dtype, np.array([[0, dim, 0]]), values):
                refuse_overflow(name, None)
        pooled.sequences[name] = SequenceOutput(values, lengths)
    pooled._stored = None


def detached(values: NDArray[Any]) -> NDArray[Any]:
    """Fit for a caller, who may write into it and keep it, even if it is a view of a frame."""
    is_small_view = values.base is not None and values.nbytes < _WORTH_KEEPING
    return values.copy() if is_small_view or not values.flags.writeable else values


def check_fits_fp16(values: Floats, names: Sequence[str], dims: Sequence[int]) -> None:
    """Refuse sums that became infinite when they were narrowed."""
    if values.itemsize == 2 and not native.are_finite(values):
        sample, column = np.argwhere(~np.isfinite(values))[0]
        refuse_overflow(names[int(np.searchsorted(np.cumsum(dims), column, "right"))], int(sample))


def refuse_overflow(output: str, sample: int | None) -> NoReturn:
    where = "" if sample is None else f" (sample {sample})"
    raise InvalidRequest(
        f"output {output!r}{where} does not fit in fp16, whose largest value is 65504; ask for fp32"
    )
