"""Reads the tables of a model that TorchRec has quantized.

Such a table is a matrix of bytes, whose shape gives neither its dim nor its dtype: 32 bytes are
16 fp16 values, or 13 to 28 int8 codes with their scale, bias and padding. The collection's `tbes`
list the dims and dtypes, but by feature and without names.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.config import TableConfig
from shardbag.checkpoints.matching import TensorCatalog, owners
from shardbag.checkpoints.tensors import MatrixReader, Packed, Tensor
from shardbag.model.schema import ROW_ALIGNMENT, SCALE_AND_BIAS_BYTES, Dtype, row_bytes
from shardbag.store.packing import unpack_rows

# By the numbers of FBGEMM's SparseType.
_DTYPES: dict[int, Dtype] = {0: "fp32", 1: "fp16", 2: "int8", 3: "int4"}
_BITS = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4}
_FLOATS = {"fp32": "float32", "fp16": "float16"}
_INTEGERS = ("uint8", "int32", "int64")
_ALIGNMENTS = [2**power for power in range(10)]
_SPLIT = ("_qscale", "_qbias")
_TBE_STATE = re.compile(r"(\d+\.)(\w+)")
_ByName = Mapping[str, Tensor]


class Layout(NamedTuple):
    """How the bytes of a quantized row are to be read."""

    dtype: Dtype
    dim: int

    def width(self, alignment: int = 1) -> int:
        used = -(-self.dim * _BITS[self.dtype] // 8)
        used += 0 if self.dtype in _FLOATS else SCALE_AND_BIAS_BYTES
        return -(-used // alignment) * alignment


class RecordedLayouts:
    """The layouts that a checkpoint's collections list. Each collection is read only once."""

    def __init__(self, catalog: TensorCatalog) -> None:
        self.catalog = catalog
        self._by_shape = cache(self._read)
        self._peers: dict[str, list[Tensor]] = {}
        for table in catalog.tables:
            self._peers.setdefault(owners(table)[0], []).append(table)

    def of(self, tensor: Tensor) -> list[Layout]:
        """Every layout that the collection lists, and that may be this table's."""
        tensors, collections = self.catalog.by_name, owners(tensor)
        by_shape = self._by_shape(collections[0]) if collections else {}
        fitting = by_shape.get((tensor.shape[0], _width(tensor, tensors)), ())
        return sorted(layout for layout in fitting if _suits(layout, tensor, tensors))

    def _read(self, collection: str) -> dict[tuple[int, int], set[Layout]]:
        listed, tensors = _listed(collection, self.catalog), self.catalog.by_name
        peers = self._peers.get(collection, [])
        shapes = {(peer.shape[0], _width(peer, tensors)) for peer in peers if len(peer.shape) == 2}
        by_shape: dict[tuple[int, int], set[Layout]] = {}
        # The padding of rows is not recorded, but it is the same throughout a collection.
        for alignment in _ALIGNMENTS:
            if shapes <= {(rows, layout.width(alignment)) for rows, layout in listed}:
                for rows, layout in listed:
                    by_shape.setdefault((rows, layout.width(alignment)), set()).add(layout)
        return by_shape


def dequantized(entry: TableConfig, tensor: Tensor, recorded: RecordedLayouts) -> Tensor:
    """The table's values, with its rows also as they are in `packed`."""
    layout = _layout(entry, tensor, recorded)
    parts = [*_scale_and_bias(tensor, recorded.catalog.by_name), tensor]

    def open_packed() -> MatrixReader:
        return partial(_read_packed, entry.name, layout, [part.open() for part in parts])

    def open_values() -> MatrixReader:
        read = open_packed()
        return lambda start, stop: unpack_rows(read(start, stop), *layout)

    shape, dtype = (tensor.shape[0], layout.dim), _FLOATS.get(layout.dtype, layout.dtype)
    return Tensor(tensor.name, shape, dtype, open_values, packed=Packed(layout.dtype, open_packed))


def _scale_and_bias(tensor: Tensor, tensors: _ByName) -> list[Tensor]:
    """Both, if the checkpoint keeps them apart from the codes."""
    found = [tensors[name] for end in _SPLIT if (name := tensor.name + end) in tensors]
    expected = [("float16", (tensor.shape[0], 1))] * 2
    if found and [(part.dtype, part.shape) for part in found] != expected:
        raise InvalidModel(f"{tensor.name!r} needs a float16 scale and bias for each of its rows")
    return found


def _layout(entry: TableConfig, tensor: Tensor, recorded: RecordedLayouts) -> Layout:
    dim, tensors = entry.embedding_dim, recorded.catalog.by_name
    dtype = entry.checkpoint_dtype or ("int4" if tensor.dtype == "uint4x2" else None)
    where = f"table {entry.name!r}: {tensor.name!r} is quantized"
    possible = recorded.of(tensor)
    if not possible and dtype and dim:
        stated, width = Layout(dtype, dim), _width(tensor, tensors)
        if width not in map(stated.width, (1, 4, 8, ROW_ALIGNMENT, 128)):
            raise InvalidModel(f"{where}, and its rows of {width} bytes are not {_say([stated])}")
        possible = [stated] if _suits(stated, tensor, tensors) else []
    fitting = [one for one in possible if dtype in (None, one.dtype) and dim in (None, one.dim)]
    if len(fitting) == 1:
        return fitting[0]
    if possible and not fitting:
        raise InvalidModel(f"{where} as {_say(possible)}, which is not what the config says")
    raise InvalidModel(
        f"{where}, and the checkpoint does not show how"
        + (f" ({_say(fitting)})" if fitting else "")
        + "; give its embedding_dim and checkpoint_dtype in the config"
    )


def _listed(collection: str, catalog: TensorCatalog) -> set[tuple[int, Layout]]:
    """The row count and layout of each feature of a collection."""
    start, tensors, listed = f"{collection}tbes.", catalog.by_name, set()
    for tensor in catalog.names.starting_with(start):
        name = tensor.name
        if not (match := _TBE_STATE.fullmatch(name, len(start))):
            continue
        if match[2] in ("index_remappings_array", "index_remapping_hash_table"):
            if all(tensor.shape):
                raise InvalidModel(f"{name!r} maps the ids of pruned tables, which is not served")
        elif match[2] == "weights_tys":
            names = [
                start + match[1] + last for last in ("weights_tys", "rows_per_table", "D_offsets")
            ]
            if not all(name in tensors for name in names):
                continue
            types, rows, offsets = (tensors[name].vector(_INTEGERS) for name in names)
            for number, count, dim in zip(types, rows, np.diff(offsets), strict=False):
                if number not in _DTYPES:
                    raise InvalidModel(
                        f"{name!r} lists FBGEMM's type number {number}; only fp32, fp16, int8 "
                        "and int4 are served, so import the float checkpoint"
                    )
                listed.add((int(count), Layout(_DTYPES[number], int(dim))))
    return listed


def _width(tensor: Tensor, tensors: _ByName) -> int:
    return tensor.shape[1] + (SCALE_AND_BIAS_BYTES if _scale_and_bias(tensor, tensors) else 0)


def _suits(layout: Layout, tensor: Tensor, tensors: _ByName) -> bool:
    if tensor.dtype == "uint4x2":
        return layout.dtype == "int4"
    return layout.dtype not in _FLOATS or not _scale_and_bias(tensor, tensors)


def _say(layouts: Sequence[Layout]) -> str:
    return " or ".join(f"{layout.dtype} of dim {layout.dim}" for layout in layouts)


def _read_packed(
    table: str, layout: Layout, parts: Sequence[MatrixReader], start: int, stop: int
) -> NDArray[Any]:
    saved = np.hstack([read(start, stop).view(np.uint8) for read in parts])
    return as_stored(table, layout, saved, np.arange(start, stop))


def as_stored(
    table: str, layout: Layout, saved: NDArray[Any], row_ids: NDArray[Any]
) -> NDArray[np.uint8]:
    """FBGEMM's rows as ours. Its padding may hold anything, and ours is zeros."""
    packed = np.zeros((len(saved), row_bytes(*layout)), np.uint8)
    packed[:, : layout.width()] = saved[:, : layout.width()]
    floats = packed.view("<f4" if layout.dtype == "fp32" else "<f2")
    is_finite = np.isfinite(floats if layout.dtype in _FLOATS else floats[:, :2]).all(axis=1)
    if not is_finite.all():
        raise InvalidModel(
            f"table {table!r}: row {row_ids[is_finite.argmin()]} holds a NaN or an infinity; "
            "only finite values can be served"
        )
    return packed
