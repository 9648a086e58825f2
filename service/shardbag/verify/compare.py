"""Checks each served table against its source."""

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import Error, Unavailable
from shardbag.checkpoints.config import Config, TableConfig
from shardbag.checkpoints.matching import table_name
from shardbag.checkpoints.sources import Source, find_sources
from shardbag.checkpoints.tensors import Tensor
from shardbag.client.sync_client import Client
from shardbag.model.model import Model
from shardbag.model.schema import Dtype, Pooling, Table
from shardbag.request.batch import JaggedBatch
from shardbag.verify.probes import Probe, in_calls, probe_bags, request_bags
from shardbag.verify.reference import Reference

_SETTINGS = (
    *("num_embeddings", "embedding_dim", "feature_names", "pooling"),
    *("is_weighted", "dtype", "ids", "position_weights"),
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
    sources = find_sources(config.model_copy(update={"tables": entries}), tensors, None, None)
    used = {source.rows.name for source in sources}
    unserved = [t.name for t in filter(table_name, tensors) if t.name not in used]
    results = [
        TableResult(e.name, fault="not served") for e in config.tables if e.name not in served
    ]
    order = sorted((entry.name for entry in entries), key=list(served).index)
    for source, name_in_place in zip(sources, order, strict=True):
        table = source.table
        result = TableResult(table.name, served[table.name].dtype)
        results.append(result)
        if name_in_place != table.name:
            result.fault = f"the service has {name_in_place!r} in its place in the output"
        elif difference := _difference(table, served[table.name]):
            result.fault = difference
        elif requests is None:
            _check(client, model, source, probe_bags(source, model.pieces, rows, random), result)
        else:
            _check(client, model, source, request_bags(table, requests), result)
    if not any(result.ids or result.fault for result in results) and (served or unserved):
        cause = "no request has an id for any table" if results else "there is no table to compare"
        raise Error(f"nothing was checked: {cause}")

    notes = [
        f"Not checked: table {name!r} is not in the config." for name in served if name not in order
    ]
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
    return entry.model_copy(update={"pooling": pooling, "dtype": dtype})


def _difference(wanted: Table, served: Table) -> str | None:
    for setting in _SETTINGS:
        if (ours := getattr(wanted, setting)) != (theirs := getattr(served, setting)):
            return f"{setting} should be {reprlib.repr(ours)}, but is {reprlib.repr(theirs)}"
    return None


def _check(
    client: Client, model: Model, source: Source, all_bags: Iterable[Probe], result: TableResult
) -> None:
    table, reference, random = source.table, Reference(source), np.random.default_rng(0)
    for bags in (call for whole in all_bags for call in in_calls(whole, table.embedding_dim)):
        weights = random.uniform(0.5, 2, len(bags.ids)).astype("f") if table.is_weighted else None
        values, lengths = _look_up(client, model, table, bags, weights)
        expected = reference.expected(bags, weights)
        result.ids += len(bags.ids)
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
) -> tuple[NDArray[np.float64], NDArray[np.int32] | None]:
    """The values, and for a sequence the lengths."""
    batch = JaggedBatch([bags.feature], bags.ids, bags.lengths, weights=weights)
    pooled = client.lookup(batch, version=model.version, tables=[table.name], dtype="fp32")
    if pooled._version_uid not in ("", model.version_uid):
        raise Unavailable(f"version {model.version} was replaced meanwhile; verify again")
    if table.pooling != "none":
        return pooled.values.astype(np.float64), None
    [sequence] = pooled.sequences.values()
    return sequence.values.astype(np.float64), sequence.lengths
