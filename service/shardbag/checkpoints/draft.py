"""Describes a checkpoint as a config that is ready to be filled in."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import yaml

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.columns import Columns, column_name
from shardbag.checkpoints.matching import (
    TensorCatalog,
    array_sources,
    is_quantized,
    owners,
    possible_tables,
    table_name,
    unusable,
)
from shardbag.checkpoints.positions import PositionWeights
from shardbag.checkpoints.quantized import Layout, RecordedLayouts
from shardbag.checkpoints.tensors import Tensor
from shardbag.checkpoints.zch import map_prefix

_INTRODUCTION = """\
# A draft config for `shardbag import --config`. No checkpoint records these, so take them from
# the model's code: each table's pooling, feature_names and is_weighted, and the tables' order.
"""
# Each table of an archive repeats the choices for its keys, so a long list is cut short.
_MAX_CHOICES = 40


def draft_config(tensors: Sequence[Tensor], notes: Sequence[str] = ()) -> str:
    """Valid YAML throughout, with whatever is not a table in comments. Pooling is left open."""
    text = _INTRODUCTION + "".join(_line(f"Note: {note}.") for note in notes)
    tables = [tensor for tensor in tensors if table_name(tensor)]
    maybe = possible_tables(tensors)
    arrays = array_sources(tensors)
    if maybe and not tables and not arrays:
        text += "# These are guesses: an nn.Embedding looks like a Linear without a bias.\n"
        tables, maybe = maybe, []
    entries, refusals, drafter = [], [], _Drafter(TensorCatalog(tensors))
    for name, tensor in zip(_names(tables), tables, strict=True):
        try:
            entries.append(drafter.entry(name, tensor))
        except InvalidModel as error:
            refusals.append(f"table {name!r}: {error}")
    for columns in arrays:
        entries += _array_entries(columns)
    if refusals and not entries and all(map(unusable, maybe)):
        raise InvalidModel(refusals[0])
    text += "".join(_line(f"LEFT OUT, as it cannot be imported: {why}.") for why in refusals)
    text += "is_weighted: false\n" + ("tables:\n" if entries else "tables: []\n") + "".join(entries)
    listed = {
        tensor.name for tensor in [*tables, *maybe, *(t for c in arrays for t in c.rows + c.keys)]
    }
    text += _comment("Not recognised, but perhaps tables; add each with `tensor`", maybe)
    return text + _comment("Other tensors", [t for t in tensors if t.name not in listed])


def _names(tables: Sequence[Tensor]) -> list[str]:
    """Each table's own name, or its whole path where two share that."""
    paths = [tensor.name.removesuffix(".weight") for tensor in tables]
    names = [table_name(tensor) or path for tensor, path in zip(tables, paths, strict=True)]
    counts = Counter(names)
    return [name if counts[name] == 1 else path for name, path in zip(names, paths, strict=True)]


class _Drafter:
    """Drafts the entries of a state dict's tables, which depend on the tensors around them."""

    def __init__(self, catalog: TensorCatalog) -> None:
        self._catalog = catalog
        self._positions, self._layouts = PositionWeights(catalog), RecordedLayouts(catalog)
        self._listed_at: dict[tuple[str, ...], str] = {}

    def entry(self, name: str, tensor: Tensor) -> str:
        text = _entry(name, tensor)
        if is_quantized(tensor) and any(tensor.shape):
            text += _layout_lines(self._layouts.of(tensor))
        if map_prefix(tensor, self._catalog):
            text += "    ids: zch\n"
            text += "    input_hash_size:  # required if it was sharded for training\n"
        if weights := self._positions.around(tensor):
            first = self._listed_at.setdefault(tuple(owners(tensor)), name)
            if first == name:
                listed = ", ".join(map(_quoted, weights))
                text += f"    # Its collection has position weights for {listed}\n"
            else:
                text += (
                    f"    # Its collection has the position weights listed at {_quoted(first)}\n"
                )
        return text


def _entry(name: str, tensor: Tensor, keys: str | None = None) -> str:
    if problem := unusable(tensor):
        raise InvalidModel(f"{tensor.name!r} {problem}")
    text = (
        f"  - name: {_quoted(name)}\n"
        f"    feature_names: [{_quoted(name)}]\n"
        f"    pooling:  # sum, mean, or none for a sequence\n"
        f"    tensor: {_quoted(tensor.name)}  # {tensor.dtype}\n"
    )
    if keys is None:
        text += f"    num_embeddings: {tensor.shape[0]}\n"
    else:
        text += f"    ids: keyed\n    keys: {keys}\n    unknown:  # error, zeros, skip or default\n"
    if not any(tensor.shape):
        text += "    embedding_dim:  # required: there is no row to show it\n"
    elif not is_quantized(tensor):
        text += f"    embedding_dim: {tensor.shape[1]}\n"
    return text


def _layout_lines(layouts: Sequence[Layout]) -> str:
    if len(layouts) == 1:
        return f"    embedding_dim: {layouts[0].dim}\n    checkpoint_dtype: {layouts[0].dtype}\n"
    return (
        "    embedding_dim:  # required: the quantized rows do not show it\n"
        "    checkpoint_dtype:  # required: fp32, fp16, int8 or int4\n"
    )


def _array_entries(columns: Columns) -> list[str]:
    """One for each matrix. Where the keys are in doubt, the choices are listed."""
    entries, choices = [], [_quoted(column_name(keys)) for keys in columns.keys[:_MAX_CHOICES]]
    choices += ["..."] if len(columns.keys) > _MAX_CHOICES else []
    for rows in columns.rows:
        name = columns.origin.name if len(columns.rows) == 1 else column_name(rows)
        keys = None
        if choices or columns.origin.is_parquet:
            is_clear = columns.has_clear_keys and len(columns.rows) == 1
            keys = choices[0] if is_clear else f" # one of: {', '.join(choices)}"
        entries.append(_entry(name, rows, keys))
    return entries


def _comment(title: str, tensors: Sequence[Tensor]) -> str:
    lines = [
        _line(f"  {_quoted(t.name)}  {t.dtype} {list(t.shape)}  {t.problem or ''}".rstrip())
        for t in tensors
    ]
    return f"\n# {title}:\n{''.join(lines)}" if lines else ""


def _line(comment: str) -> str:
    """A comment may quote the file, whose line breaks must not end it."""
    return f"# {comment if comment.isprintable() else repr(comment)[1:-1]}\n"


def _quoted(name: str) -> str:
    if re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII) and yaml.safe_load(name) == name:
        return name
    return yaml.safe_dump(name, default_style='"', width=math.inf, allow_unicode=True).strip()
