"""Which of a checkpoint's tensors are embedding tables."""

import difflib
import re
from collections.abc import Sequence

from shardbag.base.errors import InvalidModel
from shardbag.base.names import first_repeated
from shardbag.checkpoints.columns import Columns, column_name, columns_of, holds_keys
from shardbag.checkpoints.config import Config, TableConfig
from shardbag.checkpoints.name_index import NameIndex
from shardbag.checkpoints.tensors import FLOAT_LAYOUTS, Tensor

# TorchRec's two collections, and the reference DLRM. The match is at the end of the name, since
# optimizer state has the tables' shapes and names that contain theirs.
_TABLE = re.compile(r"(?:^|\.)(?:(?:embedding_bags|embeddings)\.([^.]+)|(emb_l\.\d+))\.weight\Z")

# The attributes under which TorchRec's wrappers keep the collection that they wrap.
_WRAPPED = re.compile(r"(?<![^.])_embedding_(module|bag_collection|collection)\.\Z")

# No saved row vouches for an empty table's dim, yet a row of it is made for unknown keys.
_MAX_EMPTY_DIM = 2**20


def table_name(tensor: Tensor) -> str | None:
    """The table's own name, if the tensor's name shows that it is one."""
    match = _TABLE.search(tensor.name)
    # Other models have an `embeddings` too, with norms and convolutions in it.
    if not match or (match[0].lstrip(".").startswith("embeddings.") and not _may_be_matrix(tensor)):
        return None
    return match[1] or match[2]


def possible_tables(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Other weights that may be an nn.Embedding's. They may as well be a Linear's without bias."""
    biased = {t.name.removesuffix("bias") + "weight" for t in tensors if t.name.endswith("bias")}
    return [
        tensor
        for tensor in tensors
        if (_may_be_matrix(tensor) or (len(tensor.shape) == 1 and _TABLE.search(tensor.name)))
        and _ends_with(tensor, "weight")
        and tensor.name not in biased
        and not table_name(tensor)
    ]


def owners(tensor: Tensor) -> list[str]:
    """The prefixes of a table's collection, and of each TorchRec module that wraps that.

    For "m._embedding_module.embedding_bags.t.weight" they are "m._embedding_module." and "m.".
    """
    if not (match := _TABLE.search(tensor.name)):
        return []
    prefixes = [tensor.name[: match.start() + match[0].startswith(".")]]
    while wrapped := _WRAPPED.search(prefixes[-1]):
        prefixes.append(prefixes[-1][: wrapped.start()])
    return prefixes


def default_config(tensors: Sequence[Tensor]) -> Config:
    """Every recognised table, under its own name, in the order of the sources."""
    entries = {
        tensor.name: TableConfig(name=name) for tensor in tensors if (name := table_name(tensor))
    }
    for columns in array_sources(tensors):
        entries |= {str(entry.tensor): entry for entry in columns.entries()}
    found = [(entries[tensor.name].name, tensor) for tensor in tensors if tensor.name in entries]
    if not found:
        maybe = possible_tables(tensors)
        if maybe and all(map(unusable, maybe)):
            raise InvalidModel(f"{maybe[0].name!r} {unusable(maybe[0])}")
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
    return Config(tables=[entries[tensor.name] for _, tensor in found])


def array_sources(tensors: Sequence[Tensor]) -> list[Columns]:
    """The NumPy and Parquet sources, but for an archive that holds a model's state dict."""
    return [each for each in columns_of(tensors) if not any(map(table_name, each.all))]


class TensorCatalog:
    """A checkpoint's tensors, indexed in each way that a config may name one."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.by_name = {tensor.name: tensor for tensor in tensors}
        self.names = NameIndex((tensor.name, tensor) for tensor in tensors)
        named = [(name, tensor) for tensor in tensors if (name := table_name(tensor))]
        self.tables = [tensor for _, tensor in named]
        self._tables = NameIndex(named)
        self._weights = NameIndex((t.name, t) for t in [*self.tables, *possible_tables(tensors)])
        self._paths = NameIndex((owner + name, t) for name, t in named for owner in owners(t))
        sources = array_sources(tensors)
        self._by_origin = {each.origin: each for each in sources}
        self._sources = {each.origin.name: each for each in sources}
        self._arrays = NameIndex((column_name(t), t) for each in sources for t in each.rows)

    def beside(self, tensor: Tensor) -> Columns | None:
        """The arrays of its NumPy file or Parquet table."""
        return self._by_origin.get(tensor.origin) if tensor.origin else None

    def named(self, name: str, first: Columns | None) -> list[Tensor]:
        return (first.names.named(name) if first else []) or self.names.named(name)

    def matches(self, entry: TableConfig) -> list[Tensor]:
        own = self._sources.get(entry.name)
        if entry.tensor:
            return self.named(entry.tensor, own)
        # An array of an archive may be named as its table is.
        if own:
            return [t for t in own.rows if column_name(t) == entry.name] or [own.only_rows()]
        return (
            self._arrays.exactly(entry.name)
            or self._tables.exactly(entry.name)
            or self._weights.ending_with(f"{entry.name}.weight")
            or self.names.exactly(entry.name)
            # "query.user" for the table "user" of the collection "query".
            or list({id(t): t for t in self._paths.ending_with(entry.name)}.values())
        )


def find_keys(entry: TableConfig, rows: Tensor, catalog: TensorCatalog) -> Tensor | None:
    """The tensor that has a key for each of these rows, if the table is to be keyed by one."""
    where = f"table {entry.name!r}"
    beside = catalog.beside(rows)
    if entry.is_plain and (entry.keys or (rows.origin and rows.origin.is_parquet)):
        raise InvalidModel(f"{where} has a key for each row, so it cannot have 'ids: {entry.ids}'")
    if entry.keys:
        named = catalog.named(entry.keys, beside)
        if len(named) != 1:
            others = _some(named or list(filter(holds_keys, catalog.tensors))) or "none"
            raise InvalidModel(f"{where}: 'keys' is {entry.keys!r}, but the choices are {others}")
        keys: Tensor | None = named[0]
    else:
        keys = beside.keys_of(rows) if beside and not entry.is_plain else None
    if keys and keys.problem:
        raise InvalidModel(f"{where}: {keys.name!r} {keys.problem}")
    if keys and not (holds_keys(keys) and keys.shape == rows.shape[:1]):
        raise InvalidModel(
            f"{where}: its keys must be {rows.shape[0]} integers or strings, one for each row, "
            f"but {keys.name!r} is {keys.dtype} of shape {list(keys.shape)}"
        )
    return keys


def find_tensor(entry: TableConfig, catalog: TensorCatalog) -> Tensor:
    """The one tensor that a config's entry means, if it can be imported."""
    matches = catalog.matches(entry)
    if not matches:
        raise InvalidModel(f"table {entry.name!r}: {_not_found(entry, catalog.tensors)}")
    if len(matches) > 1:
        raise InvalidModel(
            f"table {entry.name!r} could be {_some(matches)}; say which with 'tensor' in the config"
        )
    [tensor] = matches
    if problem := unusable(tensor):
        raise InvalidModel(f"table {entry.name!r}: {tensor.name!r} {problem}")
    return tensor


def check_shape(entry: TableConfig, tensor: Tensor) -> None:
    if tensor.origin and not any(tensor.shape) and not entry.embedding_dim:
        raise InvalidModel(
            f"table {entry.name!r}: {tensor.origin.path} has no rows; "
            "to start an empty table, set 'embedding_dim' in a config"
        )
    if (
        not tensor.shape[0]
        and (dim := tensor.shape[1] or entry.embedding_dim or 0) > _MAX_EMPTY_DIM
    ):
        raise InvalidModel(
            f"table {entry.name!r} has no rows and a dim of {dim:,}; "
            f"an empty table's can be at most {_MAX_EMPTY_DIM:,}"
        )
    for key, size in zip(("num_embeddings", "embedding_dim"), tensor.shape, strict=True):
        if (stated := getattr(entry, key)) not in (None, size) and any(tensor.shape):
            raise InvalidModel(
                f"table {entry.name!r}: the config says that {key} is {stated}, "
                f"but it is {size} in the checkpoint ({tensor.name!r})"
            )


def is_quantized(tensor: Tensor) -> bool:
    return tensor.dtype in ("uint8", "uint4x2")


def unusable(tensor: Tensor) -> str | None:
    """Why this tensor cannot be a table's source, if it cannot."""
    if tensor.problem:
        return tensor.problem
    if tensor.origin and tensor.origin.is_parquet and len(tensor.shape) != 2:
        return f"is {tensor.dtype}; a table's rows must be lists of floats"
    if tensor.origin and len(tensor.shape) != 2:
        return f"has shape {list(tensor.shape)}; a table has two dimensions"
    if tensor.shape == (0,):
        return (
            "has shape [0]: it was not gathered before saving, as under DeepSpeed's ZeRO-3 or "
            "FSDP; save the gathered state dict, which DeepSpeed's zero_to_fp32.py can rebuild"
        )
    if len(tensor.shape) != 2:
        hint = ", so if FSDP flattened it, save a full state dict" * (len(tensor.shape) == 1)
        return f"has shape {list(tensor.shape)}; a table has two dimensions{hint}"
    if tensor.dtype not in FLOAT_LAYOUTS and not is_quantized(tensor):
        floats = ", ".join(FLOAT_LAYOUTS)
        return f"is {tensor.dtype}; a table must be one of {floats}, or quantized by TorchRec"
    return None


def _may_be_matrix(tensor: Tensor) -> bool:
    """A weight that was not gathered has lost its shape, and an unreadable one may show none."""
    return (
        len(tensor.shape) == 2 or tensor.shape == (0,) or bool(tensor.problem and not tensor.shape)
    )


def _not_found(entry: TableConfig, tensors: Sequence[Tensor]) -> str:
    if entry.tensor:
        wanted, what, names = entry.tensor, "tensor", [tensor.name for tensor in tensors]
    else:
        wanted, what = entry.name, "table"
        names = [name for tensor in tensors if (name := table_name(tensor))]
        names += [tensor.name.removesuffix(".weight") for tensor in possible_tables(tensors)]
        names += [each.origin.name for each in array_sources(tensors)]
    close = difflib.get_close_matches(wanted, names, n=1)
    hint = f"did you mean {close[0]!r}?" if close else "`shardbag inspect` lists what it holds"
    return f"the checkpoint has no {what} {wanted!r}; {hint}"


def _ends_with(tensor: Tensor, suffix: str) -> bool:
    return f".{tensor.name}".endswith(f".{suffix}")


def _some(tensors: Sequence[Tensor]) -> str:
    more = f" and {len(tensors) - 3} more" if len(tensors) > 3 else ""
    return ", ".join(repr(tensor.name) for tensor in tensors[:3]) + more
