"""Tells from a pickle's stand-ins which tensor torch would have rebuilt."""

import math
from dataclasses import replace
from typing import Any

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.formats.pickles import StandIn, attributes, kind, sizes
from shardbag.checkpoints.formats.torch_archive import Storage
from shardbag.checkpoints.tensors import MatrixReader, Tensor, unreadable

NOT_A_TENSOR = "was saved as a Python object, such as a NumPy array; save it as a tensor"
_NOT_DENSE = "is not stored as plain dense values; save `tensor.to_dense().clone()`"
# Strides can make a few saved values into any number of them, which an import would then write.
_MAX_REPEATED_VALUES = 2**22


def tensor_from(name: str, value: Any) -> Tensor | None:
    """None if the value is not a tensor."""
    if not isinstance(value, StandIn):
        return None
    args = value.args
    match kind(value):
        case "_rebuild_tensor" | "_rebuild_tensor_v2":
            [offset] = sizes([args[1]])
            return _dense(name, args[0], offset, sizes(args[2]), sizes(args[3]), any(args[6:]))
        case "_rebuild_parameter" | "_rebuild_parameter_with_state":
            return tensor_from(name, args[0])
        case "_rebuild_from_type_v2":
            return _subclass(name, value)
        case "_rebuild_tensor_v3":
            dtype = kind(args[6])
            return unreadable(name, sizes(args[2]), dtype, f"is {dtype}, which cannot be served")
        case "_rebuild_sparse_tensor":
            # Each sparse layout puts another number of index tensors before the shape.
            shape = next((sizes(part) for part in args[1] if kind(part) == "Size"), ())
            return unreadable(name, shape, "", _NOT_DENSE)
        case "_rebuild_meta_tensor_no_storage":
            problem = "holds no values: it was on the meta device when it was saved"
            return unreadable(name, sizes(args[1]), kind(args[0]), problem)
        case "_rebuild_qtensor":
            problem = "was quantized by torch, not by TorchRec; import the float checkpoint"
            return unreadable(name, sizes(args[2]), args[0].dtype, problem)
        case other if other.startswith("_rebuild_") and "tensor" in other:
            return unreadable(name, (), "", _NOT_DENSE)
    return None


def subclass_of(value: Any) -> tuple[str, dict[str, Any]]:
    """The class and attributes of a subclass of Tensor, or of a tensor with attributes."""
    if not isinstance(value, StandIn) or kind(value) != "_rebuild_from_type_v2":
        return "", {}
    return kind(value.args[1]), attributes(value.args[3])


def _subclass(name: str, value: StandIn) -> Tensor | None:
    subclass, held = subclass_of(value)
    if subclass == "UInt4Tensor" and (codes := tensor_from(name, held["elem"])):
        return replace(codes, dtype="uint4x2")
    rebuild, _, args, _ = value.args
    if subclass in ("Tensor", "Parameter"):
        return tensor_from(name, rebuild(*args))
    shape = sizes(args[2]) if kind(rebuild).startswith(("_rebuild_wrap", "_rebuild_tens")) else ()
    return unreadable(name, shape, subclass, f"is a {subclass}, not a plain tensor")


def _dense(
    name: str,
    storage: Storage,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    is_negated: bool,
) -> Tensor:
    if is_negated:
        return unreadable(name, shape, storage.dtype, _NOT_DENSE)
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    record = storage.record
    if record is None or (all(shape) and not 0 <= offset <= last < storage.count):
        raise ValueError(f"{name!r} lies outside its saved values")
    if math.prod(shape) > max(storage.count, _MAX_REPEATED_VALUES):
        problem = f"is expanded from {storage.count:,} saved values; save `tensor.clone()`"
        return unreadable(name, shape, storage.dtype, problem)
    # Along an axis of one value, a stride is never taken, and may be anything.
    strides = tuple(step * (size > 1) for size, step in zip(shape, strides, strict=True))

    def open_rows() -> MatrixReader:
        if record.size != storage.count * storage.itemsize or not record.is_intact():
            raise InvalidModel(
                f"{record.source.path} is corrupt: the bytes of {name!r} do not match "
                "the size and checksum that were saved with them"
            )
        start = record.start + offset * storage.itemsize
        return record.source.matrix(start, storage.dtype, (*shape, 1)[1], (*strides, 1)[:2])

    return Tensor(name, shape, storage.dtype, open_rows)
