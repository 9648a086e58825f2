"""Puts the shards' part of an answer together with the part that comes from copies."""

from collections.abc import Callable

import numpy as np

from shardbag import native
from shardbag.base.context import CallContext
from shardbag.base.errors import InvalidRequest
from shardbag.fanout.threads import off_the_loop
from shardbag.local.copies import LocalRoute
from shardbag.local.keys import FoundRows
from shardbag.request.assemble import (
    check_fits_fp16,
    detached,
    place_groups,
    regroup,
    unpack_sequences,
)
from shardbag.request.batch import JaggedBatch
from shardbag.request.pooled import Floats, Group, Pooled, SequenceOutput
from shardbag.request.request import Request

Allocate = Callable[[Pooled, tuple[int, int]], Floats]
"""Gives the matrix of this shape for an answer that is otherwise complete."""

# More work than this would hold up the event loop for milliseconds.
_THREAD_FROM_VALUES = 2**25 if native.IMPLEMENTATION == "compiled" else 2**21
# A value that is written costs about as much as this many that are only added up.
_WRITE_COST = 4


async def finish(
    pooled: Pooled,
    request: Request,
    context: CallContext,
    local: LocalRoute | None = None,
    found: FoundRows | None = None,
) -> None:
    """Add the local outputs and, unless the caller `accepts_blocks`, assemble the answer."""
    if local is None and request.options.accepts_blocks:
        return
    arguments = pooled, request, local, found, context.allocate_answer or _new_matrix
    try:
        if _work_of(pooled, request, local) > _THREAD_FROM_VALUES:
            await off_the_loop(_finish, *arguments)
        else:
            _finish(*arguments)
    except (ValueError, IndexError) as error:
        # Everything was checked before, but a client's arrays are still its caller's.
        raise InvalidRequest(f"the request was changed during its lookup: {error}") from None


def _work_of(pooled: Pooled, request: Request, local: LocalRoute | None) -> int:
    """At most how many values are added up or written."""
    written = request.largest_batch * sum(pooled.dims) if pooled._groups is not None else 0
    for name, (_, dim) in (pooled._stored or {}).items():
        written += len(pooled.sequences[name].values) * dim
    return _WRITE_COST * written + (0 if local is None else request.num_ids * local.widest_row)


def _new_matrix(pooled: Pooled, shape: tuple[int, int]) -> Floats:
    return np.empty(shape, pooled.values.dtype)


def _finish(
    pooled: Pooled,
    request: Request,
    local: LocalRoute | None,
    found: FoundRows | None,
    allocate: Allocate,
) -> None:
    accepts_blocks, groups = request.options.accepts_blocks, pooled._groups
    parts = [] if local is None else local.parts_of(request, found)
    if local is not None:
        local.add_sequences(pooled, parts, may_store=accepts_blocks)
        pooled._copies_used = b""
        if found and found.unknown:
            local.add_unknown(pooled, found)
    if not accepts_blocks and pooled.sequences:
        unpack_sequences(pooled)
        for name, (rows, lengths) in pooled.sequences.items():
            pooled.sequences[name] = SequenceOutput(detached(rows), lengths)

    if groups is None:
        pooled.values = detached(pooled.values)
    elif accepts_blocks or request.is_variable:
        groups = groups if local is None else groups + local.pool_as_groups(parts)
        pooled._groups = groups if accepts_blocks else _by_batch_size(pooled, groups, request)
    else:
        pooled._groups = None
        pooled.values = _assembled(pooled, groups, local, parts, allocate)


def _assembled(
    pooled: Pooled,
    groups: list[Group],
    local: LocalRoute | None,
    parts: list[JaggedBatch],
    allocate: Allocate,
) -> Floats:
    if len(groups) == 1 and groups[0].stored is None and len(groups[0].outputs) == len(pooled.keys):
        return detached(groups[0].values)
    values = allocate(pooled, (len(pooled.values), sum(pooled.dims)))
    fits = place_groups(groups, tuple(pooled.dims), values)
    if not (fits & (local is None or local.pool_into(values, parts))):
        check_fits_fp16(values, pooled.keys, pooled.dims)
    return values


def _by_batch_size(pooled: Pooled, groups: list[Group], request: Request) -> list[Group]:
    """A variable batch's answer as the API has it: a group of values for each number of bags."""
    merged = []
    for size in dict.fromkeys([part.batch_size for part in request.parts]):
        members = [group for group in groups if group.outputs and len(group.values) == size]
        merged.append(regroup(pooled, members, size if members else request.batch_size))
    return merged
