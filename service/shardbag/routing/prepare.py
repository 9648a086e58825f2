"""Check a request's ids and weights, and put its bags in the form that shards are sent."""

from typing import NamedTuple, NoReturn

import numpy as np

from shardbag import native
from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import Integers, first_outside
from shardbag.request.batch import JaggedBatch
from shardbag.request.id_kinds import IdKinds
from shardbag.request.request import Request
from shardbag.routing.route import Route
from shardbag.routing.selection import SelectedOutput

# Finding repeats costs about as much, for each id, as moving a row of this dim from a shard.
_MIN_DIM_TO_DEDUPLICATE = 16
_MIN_IDS_TO_DEDUPLICATE = 64
_MAX_DISTINCT_SHARE = 0.8

_HOW_TO_SEND_HASHES = "; send hashes in a JaggedBatch or a KeyedJaggedTensor, or to KServe as INT64"


class SequenceLayout(NamedTuple):
    """What `merge` needs to give a sequence's rows back in the caller's order and bags."""

    lengths: Integers
    inverse: Integers | None
    """If each distinct id is looked up once: the looked-up row for each id."""
    stacked_rows: int = 0
    """If it is stacked with others: how many of the rows are its own, and not padding."""


class Prepared(NamedTuple):
    """A request that is ready to split: each id is a row of its table, or is for a shard to map.

    `parts` has the request's own parts, then those that were made for it, as `Route` numbers them.
    """

    batch_size: int
    parts: list[JaggedBatch]
    offsets: list[Integers]
    """For each part: where each bag's ids start, and where the last end."""
    sequences: list[SequenceLayout]
    skipped: list[tuple[SelectedOutput, int]]
    """How many ids were dropped, for each output whose table drops ids."""


def prepare(route: Route, request: Request) -> Prepared:
    """Refuse bad ids and weights, apply the rewrites, and give each id of a sequence a bag."""
    if request.id_kinds is not None:
        _check_id_kinds(route, request.id_kinds)
    offsets = [_validate(route, part, batch) for part, batch in enumerate(request.parts)]
    prepared = Prepared(request.batch_size, request.parts[:], offsets, [], [])
    for rewrite in route.rewrites:
        batch, skipped = rewrite.apply(request.parts[rewrite.part])
        prepared.parts.append(batch)
        has_same_bags = batch.lengths is request.parts[rewrite.part].lengths
        offsets.append(offsets[rewrite.part] if has_same_bags else batch.offsets)
        if rewrite.policy.drops_ids:
            prepared.skipped.extend(zip(rewrite.outputs, skipped.tolist(), strict=True))
    if route.stacks_sequences:
        _stack_sequences(route, prepared)
        return prepared
    for output in route.sequences:
        source, key = prepared.parts[output.part], output.key
        start, stop = offsets[output.part][[key * source.batch_size, (key + 1) * source.batch_size]]
        ids, inverse = _distinct(source.values[start:stop], output.table.embedding_dim)
        ones = np.ones(len(ids), np.int32)
        prepared.parts.append(JaggedBatch._unchecked((output.feature,), ids, ones, None, len(ids)))
        offsets.append(np.arange(len(ids) + 1))
        prepared.sequences.append(SequenceLayout(source._lengths_of(key).astype(np.int32), inverse))
    return prepared


def _stack_sequences(route: Route, prepared: Prepared) -> None:
    """Add one part for all of them. Empty bags fill each up to the longest."""
    runs = []
    for output in route.sequences:
        source, key = prepared.parts[output.part], output.key
        start_of, size = prepared.offsets[output.part].item, source.batch_size
        runs.append(source.values[start_of(key * size) : start_of((key + 1) * size)])
        lengths = source._lengths_of(key).astype(np.int32)
        prepared.sequences.append(SequenceLayout(lengths, None, len(runs[-1])))
    counts = np.array([len(run) for run in runs])
    longest, names = int(counts.max()), tuple([output.name for output in route.sequences])
    is_id = (np.arange(longest) < counts[:, None]).ravel().astype(np.int32)
    part = JaggedBatch._unchecked(names, np.concatenate(runs), is_id, None, longest)
    prepared.parts.append(part)
    prepared.offsets.append(part.offsets)


def _distinct(ids: Integers, dim: int) -> tuple[Integers, Integers | None]:
    """The ids to look up, and `SequenceLayout.inverse` if enough repeat to make it pay."""
    if len(ids) >= _MIN_IDS_TO_DEDUPLICATE and dim >= _MIN_DIM_TO_DEDUPLICATE:
        in_order = np.sort(ids)  # Several times as quick as finding the inverse too.
        if np.count_nonzero(in_order[1:] != in_order[:-1]) < _MAX_DISTINCT_SHARE * len(ids):
            return np.unique(ids, return_inverse=True)
    return ids, None


def _check_id_kinds(route: Route, kinds: IdKinds) -> None:
    """A hash taken for an id, or an id for a hash, would find a wrong row or none."""
    if kinds.strings.isdisjoint(route.integer_features) and kinds.integers.isdisjoint(
        route.string_features
    ):
        return
    for output in route.outputs:
        takes_strings = output.table.has_string_keys
        if output.feature in (kinds.integers if takes_strings else kinds.strings):
            given, wanted = ("integers", "strings") if takes_strings else ("strings", "integers")
            raise InvalidRequest(
                f"feature {output.feature!r} has {given}, but table {output.table.name!r} takes "
                + wanted
                + (_HOW_TO_SEND_HASHES if takes_strings else "")
            )


def _validate(route: Route, part: int, batch: JaggedBatch) -> Integers:
    """Check one part, and return its offsets. The caller may have reused its arrays."""
    offsets = np.empty(len(batch.lengths) + 1, np.int32)
    has_weights = batch.weights is None or len(batch.weights) == len(batch.values)
    has_lengths = len(batch.lengths) == len(batch.keys) * batch.batch_size
    limits = route.row_limits[part]
    if not (
        has_weights
        and has_lengths
        and native.check_bags(batch.values, batch.lengths, limits, offsets)
    ):
        batch._check()
        if (position := first_outside(batch.values, batch._key_bounds(), limits)) is not None:
            _refuse_id(route, part, batch, position)
        raise InvalidRequest("the request was changed during its lookup")
    if batch.weights is not None and not np.isfinite(batch.weights).all():
        position = int(np.argmin(np.isfinite(batch.weights)))
        key, sample = _locate(batch, position)
        raise InvalidRequest(
            f"feature {batch.keys[key]!r}: weight {batch.weights[position]} (sample {sample}) "
            "is not a finite 32-bit float"
        )
    return offsets


def _refuse_id(route: Route, part: int, batch: JaggedBatch, position: int) -> NoReturn:
    key, sample = _locate(batch, position)
    tables = [out.table for out in route.outputs if (out.part, out.key) == (part, key)]
    table = min((t for t in tables if not t.id_policy.takes_any_id), key=lambda t: t.num_embeddings)
    raise InvalidRequest(
        f"feature {batch.keys[key]!r}: id {batch.values[position]} (sample {sample}) "
        f"is outside table {table.name!r}, which has {table.num_embeddings} rows"
    )


def _locate(batch: JaggedBatch, position: int) -> tuple[int, int]:
    """The key and the sample of `batch.values[position]`."""
    return divmod(int(batch.offsets.searchsorted(position, "right")) - 1, batch.batch_size)
