"""Checks each served table against its source."""

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import Error, InvalidRequest, Unavailable
from shardbag.checkpoints.config import Config, TableConfig
from shardbag.checkpoints.matching import array_sources, table_name
from shardbag.checkpoints.sources import Defaults, find_sources
from shardbag.checkpoints.tensors import Tensor
from shardbag.client.sync_client import Client
from shardbag.model.model import Model
from shardbag.model.schema import Dtype, Pooling, Table
from shardbag.request.batch import JaggedBatch
from shardbag.verify.probes import Probe, bags_by_feature, in_calls, probe_bags
from shardbag.verify.reference import Reference

_SETTINGS = (
    *("num_embeddings", "embedding_dim", "feature_names", "pooling"),
    *("is_weighted", "dtype", "ids", "position_weights", "keyed"),
)


@dataclass
class TableResult:
    """What checking one table found. It passed unless it has a `fault`, the first one seen."""

    name: str
    dtype: str = ""
    ids: int = 0
    """How many were looked up."""
    error: float = 0.0
    """The largest distance from what the checkpoint's own values give."""
    unexplained: float = 0.0
    """The largest distance from what they give once they are rounded to the dtype."""
    fault: str | None = None


@dataclass(frozen=True)
class Report:
    """What checking one version found. `notes` names the tables that were not checked."""

    model: Model
    tables: list[TableResult]
    notes: list[str]


def verify(
    client: Client,
    tensors: Sequence[Tensor],
    config: Config | None = None,
    *,
    pooling: Pooling | None = None,
    dtype: Dtype | None = None,
    requests: Sequence[JaggedBatch] | None = None,
    rows: int = 256,
    version: int | None = None,
) -> Report:
    """Every lookup names one version, so a swap meanwhile cannot pass for a fault."""
    client._client._use_no_copies()
    model, random = client.model(version), np.random.default_rng(0)
    served = model.schema.by_name
    config = config or Config(tables=[_as_served(table) for table in model.tables])
    entries = [
        _completed(entry, served[entry.name], pooling, dtype)
        for entry in config.tables
        if entry.name in served
    ]
    sources = find_sources(config.model_copy(update={"tables": entries}), tensors, Defaults())
    used = {source.rows.name for source in sources}
    arrays = [rows for columns in array_sources(tensors) for rows in columns.rows]
    unserved = [t.name for t in [*filter(table_name, tensors), *arrays] if t.name not in used]
    results = [
        TableResult(e.name, fault="not served") for e in config.tables if e.name not in served
    ]
    places = {name: place for place, name in enumerate(served)}
    order = sorted((entry.name for entry in entries), key=places.__getitem__)
    requested = None if requests is None else bags_by_feature(requests)
    for source, name_in_place in zip(sources, order, strict=True):
        table = source.table
        result = TableResult(table.name, served[table.name].dtype)
        results.append(result)
        if name_in_place != table.name:
            result.fault = f"the service has {name_in_place!r} in its place in the output"
        elif difference := _difference(table, served[table.name]):
            result.fault = difference
        else:
            reference = Reference(source)
            if requested is None:
                pieces = model.plan.tables[table.name].pieces
                bags: Iterable[Probe] = probe_bags(source, reference.keys, pieces, rows, random)
            else:
                bags = (requested[name] for name in table.feature_names if name in requested)
            _check(client, model, reference, bags, result)
    if not any(result.ids or result.fault for result in results) and (served or unserved):
        cause = "no request has an id for any table" if results else "there is no table to compare"
        raise Error(f"nothing was checked: {cause}")

    left = sorted(served.keys() - order, key=places.__getitem__)
    notes = [f"Not checked: table {name!r} is not in the config." for name in left]
    notes += [f"Not checked: the checkpoint's {name!r}." for name in unserved]
    return Report(model, results, notes)


def _as_served(table: Table) -> TableConfig:
    """Without a config, what no checkpoint records can only be taken from the service."""
    return TableConfig(
        name=table.name,
        feature_names=list(table.feature_names),
        is_weighted=table.is_weighted,
        ids="exact" if table.id_policy.has_id_map else table.ids,
    )


def _completed(
    entry: TableConfig, served: Table, pooling: Pooling | None, dtype: Dtype | None
) -> TableConfig:
    pooling = entry.pooling or pooling or served.pooling
    dtype = entry.dtype or dtype or served.dtype
    settings: dict[str, Any] = {"pooling": pooling, "dtype": dtype}
    # What an import's flags, or its config, may have said of a keyed table.
    if (keyed := served.keyed) and len(keyed.default_rows) > 1:
        stated = entry.input_hash_size
        settings["input_hash_size"] = keyed.input_hash_size if stated is None else stated
    elif keyed and entry.unknown is None:
        default_row = entry.default_row or next(map(list, keyed.default_rows), None)
        settings |= {"unknown": keyed.unknown, "default_row": default_row}
    return entry.model_copy(update=settings)


def _difference(wanted: Table, served: Table) -> str | None:
    if wanted.keyed and served.keyed:  # Its size is only for the planner.
        keyed = replace(wanted.keyed, is_size_stated=served.keyed.is_size_stated)
        wanted = replace(wanted, num_embeddings=served.num_embeddings, keyed=keyed)
    for setting in _SETTINGS:
        if (ours := getattr(wanted, setting)) != (theirs := getattr(served, setting)):
            return f"{setting} should be {reprlib.repr(ours)}, but is {reprlib.repr(theirs)}"
    return None


def _check(
    client: Client,
    model: Model,
    reference: Reference,
    all_bags: Iterable[Probe],
    result: TableResult,
) -> None:
    table, random = reference.table, np.random.default_rng(0)
    for bags in (call for whole in all_bags for call in in_calls(whole, table.embedding_dim)):
        weights = random.uniform(0.5, 2, len(bags.ids)).astype("f") if table.is_weighted else None
        try:
            values, lengths, unknown = _look_up(client, model, table, bags, weights)
        except InvalidRequest as error:
            if not table.keyed:
                raise
            result.fault = str(error)  # It lacks a key, and refuses those.
            return
        expected = reference.expected(bags, weights)
        result.ids += len(bags.ids)
        if unknown != expected.unknown:
            result.fault = (
                f"feature {bags.feature!r}: {unknown} of {len(bags.ids)} keys are unknown, "
                f"where {expected.unknown} should be"
            )
            return
        if lengths is not None and not np.array_equal(lengths, expected.lengths):
            result.fault = f"feature {bags.feature!r}: the sequences have the wrong lengths"
            return
        distance = np.abs(values - expected.stored)
        result.error = max(result.error, float(np.abs(values - expected.exact).max(initial=0)))
        result.unexplained = max(result.unexplained, float(distance.max(initial=0)))
        # Written so that a NaN fails too.
        wrong = np.flatnonzero(~(distance <= expected.tolerance).all(axis=1))
        if len(wrong) and not result.fault:
            first = wrong[0]
            bag = first if lengths is None else lengths.cumsum().searchsorted(first, "right")
            ids = bags.ids[bags.lengths[:bag].sum() :][: bags.lengths[bag]].tolist()
            result.fault = (
                f"feature {bags.feature!r}, ids {reprlib.repr(ids)}: off by "
                f"{distance[first].max():.2g}, with {expected.tolerance[first, 0]:.2g} allowed"
            )


def _look_up(
    client: Client,
    model: Model,
    table: Table,
    bags: Probe,
    weights: NDArray[np.float32] | None,
) -> tuple[NDArray[np.float64], NDArray[np.int32] | None, int]:
    """The values, for a sequence the lengths, and how many keys were unknown."""
    batch = JaggedBatch([bags.feature], bags.ids, bags.lengths, weights=weights)
    pooled = client.lookup(batch, version=model.version, tables=[table.name], dtype="fp32")
    if pooled._version_uid not in ("", model.version_uid):
        raise Unavailable(f"version {model.version} was replaced meanwhile; verify again")
    unknown = sum(pooled.unknown.values())
    if table.pooling != "none":
        return pooled.values.astype(np.float64), None, unknown
    [sequence] = pooled.sequences.values()
    return sequence.values.astype(np.float64), sequence.lengths, unknown
