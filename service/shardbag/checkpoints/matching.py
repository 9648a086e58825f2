"""Which of a checkpoint's tensors are embedding tables."""

import difflib
import re
from collections.abc import Sequence

from shardbag.checkpoints.config import Config, TableConfig
from shardbag.checkpoints.tensors import FLOAT_LAYOUTS, Tensor
from shardbag.core.errors import InvalidModel
from shardbag.core.schema import first_repeated

# TorchRec's two collections, and the reference DLRM. The match is at the end of the name, since
# optimizer state has the tables' shapes and names that contain theirs.
_TABLE = re.compile(r"(?:^|\.)(?:(?:embedding_bags|embeddings)\.([^.]+)|(emb_l\.\d+))\.weight\Z")

# Where one of these is in a checkpoint, the rows alone are not the model.
_NOT_PLAIN = {
    "zero-collision hashing (ZCH)": r"_managed_collision_modules|_mch_\w+|_hash_zch_\w+",
    "position-weighted features": r"position_weights?",
    "feature processors": r"_feature_processors",
    "in-training pruning (ITEP)": r"\w+_itp_address_lookup",
}


def table_name(tensor: Tensor) -> str | None:
    """The table's own name, if the tensor's name shows that it is one."""
    match = _TABLE.search(tensor.name)
    return (match[1] or match[2]) if match and len(tensor.shape) == 2 else None


def possible_tables(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Other weights that may be an nn.Embedding's. They may as well be a Linear's without bias."""
    biased = {t.name.removesuffix("bias") + "weight" for t in tensors if t.name.endswith("bias")}
    return [
        tensor
        for tensor in tensors
        if len(tensor.shape) == 2
        and _ends_with(tensor, "weight")
        and tensor.name not in biased
        and not table_name(tensor)
    ]


def refuse_unsupported(tensors: Sequence[Tensor]) -> None:
    for kind, marker in _NOT_PLAIN.items():
        for tensor in tensors:
            if re.search(rf"(^|\.)({marker})(\.|$)", tensor.name):
                raise InvalidModel(
                    f"the checkpoint uses {kind} (it holds {tensor.name!r}), which is not "
                    "supported yet: its rows alone, served as plain tables, give wrong scores"
                )


def default_config(tensors: Sequence[Tensor]) -> Config:
    """Every recognised table, under its own name."""
    found = [(name, tensor) for tensor in tensors if (name := table_name(tensor))]
    if not found:
        maybe = possible_tables(tensors)
        raise InvalidModel(
            f"no embedding table is recognised among the checkpoint's {len(tensors)} tensors; "
            + (
                f"list them in a config (`shardbag inspect` drafts one), perhaps {_some(maybe)}"
                if maybe
                else "name each with 'tensor' in a config, or give 'tables: []' for no tables"
            )
        )
    if twice := first_repeated(name for name, _ in found):
        raise InvalidModel(
            f"several tables are named {twice!r}: {_some([t for n, t in found if n == twice])}; "
            "tell them apart in a config (`shardbag inspect` drafts one)"
        )
    return Config(tables=[TableConfig(name=name) for name, _ in found])


def find_tensor(entry: TableConfig, tensors: Sequence[Tensor]) -> Tensor:
    """The one tensor that a config's entry means, if it can be imported."""
    matches = _matches(entry, tensors)
    if not matches:
        raise InvalidModel(f"table {entry.name!r}: {_not_found(entry, tensors)}")
    if len(matches) > 1:
        raise InvalidModel(
            f"table {entry.name!r} could be {_some(matches)}; say which with 'tensor' in the config"
        )
    [tensor] = matches
    if problem := unusable(tensor):
        raise InvalidModel(f"table {entry.name!r}: {tensor.name!r} {problem}")
    for key, size in zip(("num_embeddings", "embedding_dim"), tensor.shape, strict=True):
        if (stated := getattr(entry, key)) not in (None, size):
            raise InvalidModel(
                f"table {entry.name!r}: the config says that {key} is {stated}, "
                f"but it is {size} in the checkpoint ({tensor.name!r})"
            )
    return tensor


def unusable(tensor: Tensor) -> str | None:
    """Why this tensor cannot be a table's source, if it cannot."""
    if tensor.problem:
        return tensor.problem
    if len(tensor.shape) != 2:
        return f"has shape {list(tensor.shape)}; a table has two dimensions"
    if re.fullmatch(r"q?u?int(8|4x2)", tensor.dtype):
        return (
            f"is {tensor.dtype}: quantized checkpoints are not supported yet; "
            "import the float checkpoint with --dtype"
        )
    if tensor.dtype not in FLOAT_LAYOUTS:
        return f"is {tensor.dtype}; a table must be one of {', '.join(FLOAT_LAYOUTS)}"
    return None


def _matches(entry: TableConfig, tensors: Sequence[Tensor]) -> list[Tensor]:
    if entry.tensor:
        exact = [tensor for tensor in tensors if tensor.name == entry.tensor]
        return exact or [tensor for tensor in tensors if _ends_with(tensor, entry.tensor)]
    weight = f"{entry.name}.weight"
    return (
        [tensor for tensor in tensors if table_name(tensor) == entry.name]
        or [
            tensor
            for tensor in [*filter(table_name, tensors), *possible_tables(tensors)]
            if _ends_with(tensor, weight)
        ]
        or [tensor for tensor in tensors if tensor.name == entry.name]
    )


def _not_found(entry: TableConfig, tensors: Sequence[Tensor]) -> str:
    if entry.tensor:
        wanted, what, names = entry.tensor, "tensor", [tensor.name for tensor in tensors]
    else:
        wanted, what = entry.name, "table"
        names = [name for tensor in tensors if (name := table_name(tensor))]
        names += [tensor.name.removesuffix(".weight") for tensor in possible_tables(tensors)]
    close = difflib.get_close_matches(wanted, names, n=1)
    hint = f"did you mean {close[0]!r}?" if close else "`shardbag inspect` lists what it holds"
    return f"the checkpoint has no {what} {wanted!r}; {hint}"


def _ends_with(tensor: Tensor, suffix: str) -> bool:
    return f".{tensor.name}".endswith(f".{suffix}")


def _some(tensors: Sequence[Tensor]) -> str:
    more = f" and {len(tensors) - 3} more" if len(tensors) > 3 else ""
    return ", ".join(repr(tensor.name) for tensor in tensors[:3]) + more
