"""`export`: a model's tables, as the next version in a model directory."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from shardbag.base.errors import InvalidModel
from shardbag.model.id_policy import PLAIN_POLICIES
from shardbag.model.schema import Schema, Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import chunk_ranges, pack_rows
from shardbag.torch.collection import Collection, label
from shardbag.torch.finding import find_collections, name_tables
from shardbag.torch.probe import check_lookup
from shardbag.torch.quantized import QuantizedRows
from shardbag.torch.ranks import Ask, Ranks
from shardbag.torch.report import MoveReport, deliver, make_report
from shardbag.torch.rows import LocalRows, LocalTable, RowGatherer
from shardbag.torch.subclass_probe import check_subclass
from shardbag.torch.zch import RankMap, as_keyed, distinct_parts

PerTable = str | Mapping[str, str] | None

_KEPT_AS = {torch.float32: "fp32", torch.bfloat16: "fp32", torch.float16: "fp16"}


def export(
    model: nn.Module,
    model_dir: str | Path,
    *,
    dtype: PerTable = None,
    ids: PerTable = None,
    weighted: Sequence[str] = (),
    exclude: Sequence[str] = (),
    report: Callable[[MoveReport], object] | None = None,
    short_updates: bool = False,
) -> int:
    """Write the model's tables as the next version, and return its number.

    Call it on every rank of a sharded model: rank 0 writes what the others send it.

    `dtype` and `ids` are one value for all tables, or a dict by table name. `weighted` lists the
    nn.EmbeddingBags that get `per_sample_weights`, and `exclude` the modules to leave out, both by
    their paths in the model. `report`, such as `print`, is given what was moved and what was left.
    With `short_updates`, the row updates that follow leave their unchanged tables out of the
    manifest, and release 0.1.0 cannot read them.
    """
    ranks, local = Ranks(model), LocalRows()
    own_maps: dict[str, RankMap] = {}
    quantized: dict[str, QuantizedRows] = {}
    reports: list[MoveReport] = []

    def prepare() -> tuple[Schema, dict[str, LocalTable]]:
        collections = find_collections(model, exclude)
        _check_weighted(collections, weighted)
        tables, moved = [], []
        for collection, names in zip(collections, name_tables(collections), strict=True):
            _warn_of_misdivided_outputs(collection)
            weights = collection.weights()
            for name, _, own in names:
                table = replace(own, name=name, is_weighted=own.is_weighted or name in weighted)
                if collection.quantized:
                    quantized[name] = collection.quantized[own.name]
                else:
                    local.add(table, weights[own.name])
                if own.name in collection.zch:
                    own_maps[name] = RankMap.of(collection.zch[own.name])
                tables.append(table)
            check_lookup(collection)
            check_subclass(collection)
            moved.append((collection, tables[len(tables) - len(names) :]))
        reports.append(make_report("export", model, moved, exclude))
        return _schema(tables, local.held, dtype, ids), local.held

    schemas, held = zip(*ranks.each(prepare), strict=True)
    for rank, schema in enumerate(schemas):
        if schema != schemas[0]:
            raise InvalidModel(f"ranks 0 and {rank} differ in their tables or in export's options")
    reader = RowGatherer([t for t in schemas[0].tables if t.name not in quantized], held)

    def write(ask: Ask) -> int:
        def packed(table: Table) -> Iterator[NDArray[np.uint8]]:
            for start, stop in chunk_ranges(table):
                wanted, source = np.arange(start, stop), quantized.get(table.name)
                if (
                    source and source.layout.dtype == table.dtype
                ):  # Quantizing again would round again.
                    yield source.stored(wanted)
                else:
                    rows = source.values(wanted) if source else reader.read(ask, table, wanted)
                    yield pack_rows(rows, table.dtype, table=table.name, first_row=start)

        tables, id_maps, keyed = dict(schemas[0].by_name), {}, {}
        for name in own_maps:
            if len(parts := distinct_parts(ask(name, range(ranks.count)))) == 1:
                id_maps[name] = parts[0].id_map
            else:
                read = partial(reader.read, ask, tables[name])
                tables[name], keyed[name] = as_keyed(tables[name], parts, read)
        schema = Schema(tuple(tables.values()))
        directory = ModelDirectory(model_dir)
        return directory.publish(schema, packed, id_maps, keyed, short_updates).version

    def answer(question: Any) -> Any:
        """Asked for a table's name, a rank gives its part of that table's map."""
        return (
            own_maps[question] if isinstance(question, str) else local.answer(question, ranks.rank)
        )

    version = ranks.lead(write, answer)
    deliver(reports[0], report)
    return version


def _check_weighted(collections: Sequence[Collection], weighted: Sequence[str]) -> None:
    bags = [each.tables[0].name for each in collections if each.is_plain and each.is_pooled]
    if isinstance(weighted, str) or not set(weighted) <= set(bags):
        raise InvalidModel(
            f"weighted is {weighted!r}, but must be a list of the model's nn.EmbeddingBags: {bags}"
        )


def _warn_of_misdivided_outputs(collection: Collection) -> None:
    """Once a sharded collection has a row-wise MEAN table, TorchRec divides other outputs too.

    It is no refusal: the rows are right, and bags of one id are not affected.
    """
    module = collection.holder
    if not getattr(module, "_has_mean_pooling_callback", False):
        return
    undivided = module._pooling_type_to_rs_features.get("SUM", ())
    affected = []
    for table in collection.tables:
        sharding = module.module_sharding_plan[table.name].sharding_type
        needs_dividing = table.pooling == "mean" and sharding in ("row_wise", "table_row_wise")
        if any((key not in undivided) != needs_dividing for key in table.feature_names):
            affected.append(table.name)
    if affected:
        warnings.warn(
            f"{label(collection.path, collection.module)} has a row-wise MEAN table, so TorchRec "
            f"did not pool tables {affected} as configured. They are served as configured, which "
            "differs from training for bags of several ids; give row-wise MEAN tables a "
            "collection of their own",
            RuntimeWarning,
            stacklevel=1,
        )


def _schema(
    tables: Sequence[Table], held: Mapping[str, LocalTable], dtype: PerTable, ids: PerTable
) -> Schema:
    dtypes = _by_table("dtype", dtype, [table.name for table in tables])
    policies = _by_table("ids", ids, [t.name for t in tables if not t.id_policy.has_id_map])
    for policy in policies.values():
        if policy not in PLAIN_POLICIES:
            raise InvalidModel(f"ids is {policy!r}; choose from {', '.join(PLAIN_POLICIES)}")
    chosen = []
    for table in tables:
        name = table.name
        if name in dtypes or name not in held:  # A quantized table has its dtype already.
            stored_as = dtypes.get(name, table.dtype)
        elif (stored_as := _KEPT_AS.get(held[name].dtype)) is None:
            raise InvalidModel(
                f"table {name!r} is {held[name].dtype}; pass dtype='fp32' to narrow it"
            )
        chosen.append(replace(table, dtype=stored_as, ids=policies.get(name, table.ids)))
    return Schema(tuple(chosen))


def _by_table(option: str, given: PerTable, names: list[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(names, given)
    known = set(names)
    for name in given:
        if name not in known:
            raise InvalidModel(f"{option} names table {name!r}, but applies only to {names}")
    return dict(given)
