"""Copies of one version's tables, and the pooling of a request's bags from them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag import native
from shardbag.base.errors import Error
from shardbag.local.copy import Copy
from shardbag.local.keys import FoundRows, KeyFinder
from shardbag.model.model import Model, split_content_ids
from shardbag.request.assemble import check_fits_fp16, refuse_overflow
from shardbag.request.batch import JaggedBatch
from shardbag.request.pooled import Floats, Group, Pooled, SequenceOutput, StoredForm
from shardbag.request.request import Request, Signature
from shardbag.routing.rewrite import plan_rewrites
from shardbag.routing.selection import SelectedOutput, select_outputs
from shardbag.routing.shortcuts import is_smaller_stored

_CACHED_ROUTES = 64


class Copies:
    """Some tables of one version. A lookup keeps the set that it offered until it is answered."""

    def __init__(self, model: Model, by_table: Mapping[str, Copy]) -> None:
        self.by_table = by_table
        self.offer = lru_cache(_CACHED_ROUTES)(partial(_offer, by_table))
        """From a signature's keys to the content ids of the copies that serve them."""
        self.has_keys = any(copy.key_index for copy in by_table.values())
        self.key_finder = lru_cache(_CACHED_ROUTES)(partial(KeyFinder, model.schema, by_table))
        self.route = lru_cache(_CACHED_ROUTES)(
            partial(LocalRoute, model, by_table, self.key_finder)
        )

    def is_of(self, by_table: Mapping[str, Copy]) -> bool:
        ours, theirs = self.by_table.values(), by_table.values()
        return [copy.content_id for copy in ours] == [copy.content_id for copy in theirs]


def _offer(by_table: Mapping[str, Copy], keys: tuple[tuple[str, ...], ...]) -> bytes:
    asked = {key for part in keys for key in part}
    serving = [copy for copy in by_table.values() if not asked.isdisjoint(copy.table.feature_names)]
    return b"".join(copy.content_id for copy in serving)


class _PartLookups(NamedTuple):
    """The pooled outputs whose bags are in one part, and two ways to lay their sums out."""

    part: int
    outputs: list[SelectedOutput]
    positions: list[int]
    in_answer: list[native.TableLookup]
    side_by_side: list[native.TableLookup]


class LocalRoute:
    """For requests of one signature: how to compute the outputs of the copies that were `used`.

    The request has been checked by then, with the whole route. A content id stands for the
    schema too, so `model` describes whichever version answered.
    """

    def __init__(
        self,
        model: Model,
        by_table: Mapping[str, Copy],
        key_finder: Callable[[Signature], KeyFinder],
        signature: Signature,
        used: bytes,
    ) -> None:
        confirmed = set(split_content_ids(used))
        self._rows = {n: copy.rows for n, copy in by_table.items() if copy.content_id in confirmed}
        if len(self._rows) != len(confirmed):
            raise Error("the reply leaves out a table that no copy was offered for")
        every = select_outputs(model.schema, model.plan, signature)
        outputs = [output for output in every if output.table.name in self._rows]
        self.widest_row = max([output.table.embedding_dim for output in outputs], default=0)
        self._half = signature.options.dtype == "fp16"
        self._keyed_names = {output.name for output in outputs if output.table.keyed}
        by_row = [output for output in outputs if not output.table.keyed]
        self._rewrites, rewritten = plan_rewrites(by_row, first_part=len(signature.keys))
        for output in filter(lambda output: output.table.keyed, outputs):
            part, key = key_finder(signature).places[output.name]
            first_part = len(signature.keys) + len(self._rewrites)
            rewritten[output.name] = output._replace(part=first_part + part, key=key)
        self._sequences = [out for out in rewritten.values() if out.table.pooling == "none"]
        self._sequence_names = [out.name for out in every if out.table.pooling == "none"]

        pooled = [output for output in every if output.table.pooling != "none"]
        columns = list(accumulate([output.table.embedding_dim for output in pooled], initial=0))
        by_part: dict[int, dict[int, SelectedOutput]] = defaultdict(dict)
        for position, output in enumerate(pooled):
            if (placed := rewritten.get(output.name)) is not None:
                by_part[placed.part][position] = placed
        self._parts = []
        for part, members in by_part.items():
            positions, own = list(members), list(members.values())
            starts = accumulate([output.table.embedding_dim for output in own], initial=0)
            in_answer = list(map(self._lookup, own, [columns[at] for at in positions]))
            self._parts.append(
                _PartLookups(part, own, positions, in_answer, list(map(self._lookup, own, starts)))
            )

    def _lookup(self, output: SelectedOutput, column: int) -> native.TableLookup:
        table = output.table
        rows, is_mean = self._rows[table.name], table.pooling == "mean"
        is_weighted = table.is_weighted or bool(output.position_weights)
        return native.TableLookup(
            rows, table.dtype, table.embedding_dim, output.key, column, is_mean, is_weighted
        )

    def parts_of(self, request: Request, found: FoundRows | None) -> list[JaggedBatch]:
        """The request's own parts, then those in which raw ids and keys have become rows."""
        rewritten = [rewrite.apply(request.parts[rewrite.part])[0] for rewrite in self._rewrites]
        return request.parts + rewritten + (found.parts if found else [])

    def add_unknown(self, pooled: Pooled, found: FoundRows) -> None:
        """Only of the copies that were used. The shards have answered for the others."""
        if own := {name: found.unknown[name] for name in found.unknown.keys() & self._keyed_names}:
            pooled._unknown = (pooled._unknown or {}) | own

    def pool_into(self, values: Floats, parts: list[JaggedBatch]) -> bool:
        """Into their columns of the whole answer. False if a sum does not fit in fp16."""
        fits = True
        for each in self._parts:
            batch = parts[each.part]
            fits &= native.pool(each.in_answer, batch.values, batch.lengths, batch.weights, values)
        return fits

    def pool_as_groups(self, parts: list[JaggedBatch]) -> list[Group]:
        groups = []
        for part, outputs, positions, _, lookups in self._parts:
            batch, dims = parts[part], [lookup.dim for lookup in lookups]
            values = np.empty((batch.batch_size, sum(dims)), "<f2" if self._half else "<f4")
            if not native.pool(lookups, batch.values, batch.lengths, batch.weights, values):
                check_fits_fp16(values, [output.name for output in outputs], dims)
            groups.append(Group(positions, [output.feature for output in outputs], values))
        return groups

    def add_sequences(self, pooled: Pooled, parts: list[JaggedBatch], may_store: bool) -> None:
        for output in self._sequences:
            table, batch = output.table, parts[output.part]
            lengths = batch._lengths_of(output.key).astype(np.int32)
            first = int(batch.lengths[: output.key * batch.batch_size].sum())
            ids, rows = batch.values[first : first + int(lengths.sum())], self._rows[table.name]
            if may_store and is_smaller_stored(output, self._half):
                values: NDArray[Any] = rows.take(ids, axis=0)
                form = StoredForm(table.dtype, table.embedding_dim)
                pooled._stored = {**(pooled._stored or {}), output.name: form}
            else:
                values = np.empty((len(ids), table.embedding_dim), pooled.values.dtype)
                if not native.gather(rows, table.dtype, table.embedding_dim, ids, values):
                    refuse_overflow(output.name, None)
            pooled.sequences[output.name] = SequenceOutput(values, lengths)
        if self._sequences:
            pooled.sequences = {name: pooled.sequences[name] for name in self._sequence_names}
