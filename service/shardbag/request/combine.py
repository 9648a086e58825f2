"""Many requests as one, and their answer as many again."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from shardbag import native
from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import Integers, offsets_of
from shardbag.request.batch import JaggedBatch
from shardbag.request.id_kinds import join_id_kinds
from shardbag.request.pooled import Group, Pooled, SequenceOutput
from shardbag.request.request import Request


def combine(requests: Sequence[Request]) -> Request:
    """The bags of requests with one signature, in order. Each part of each has at least one."""
    first = requests[0]
    parts = [
        _combine_batches([request.parts[part] for request in requests])
        for part in range(len(first.parts))
    ]
    batch_size = sum([request.batch_size for request in requests])
    combined = Request(parts, batch_size, first.options, first.is_variable)
    # An answer's groups are told apart by their number of bags. The batcher sends these apart.
    if first.is_variable and combined.signature().groups != first.signature().groups:
        raise InvalidRequest("two groups of these variable batches would become one")
    combined.id_kinds = join_id_kinds([request.id_kinds for request in requests])
    if counts := [request.unknown_in_copies for request in requests if request.unknown_in_copies]:
        combined.unknown_in_copies = sum(map(Counter, counts), Counter())
    return combined


def _combine_batches(batches: list[JaggedBatch]) -> JaggedBatch:
    keys, size = batches[0].keys, sum([batch.batch_size for batch in batches])
    members = [(batch.values, batch.lengths, batch.weights) for batch in batches]
    count, id_bytes = 0, 4
    for ids, _, _ in members:
        count += len(ids)
        id_bytes |= ids.itemsize
    values: Integers = np.empty(count, "i4" if id_bytes == 4 else "i8")
    lengths = np.empty(len(keys) * size, np.int32)
    weights = None if batches[0].weights is None else np.empty(count, np.float32)
    try:
        native.join_bags(members, len(keys), (values, lengths, weights))
    except ValueError:
        # A caller may have rewritten its lengths since they were checked. Its surplus ids must
        # not end up in a neighbour's bags.
        raise InvalidRequest("the lengths or weights of a batch no longer match its ids") from None
    return JaggedBatch._unchecked(keys, values, lengths, weights, size)


def separate(pooled: Pooled, requests: Sequence[Request]) -> list[Pooled]:
    """Each one's rows of an answer to `combine(requests)`, in which nothing is missing."""
    keys, dims, values, version = pooled.keys, pooled.dims, pooled.values, pooled.version
    samples = _spans([request.batch_size for request in requests])
    # Each request's rows of an array, by the array's length.
    spans = {samples[-1][1]: samples}
    for part in range(len(requests[0].parts)) if requests[0].is_variable else ():
        bags = _spans([request.parts[part].batch_size for request in requests])
        spans[bags[-1][1]] = bags
    rest = pooled._version_uid, pooled._stored, pooled._copies_used, pooled._line_uid
    answers = [
        Pooled(keys[:], dims[:], values[a:b], version, [], {}, None, *rest) for a, b in samples
    ]
    if (groups := pooled._groups) is not None:
        cuts = [spans[len(group.values)] if group.outputs else samples for group in groups]
        for i, answer in enumerate(answers):
            answer._groups = [
                Group(outputs, features, rows[cut[i][0] : cut[i][1]], stored)
                for (outputs, features, rows, stored), cut in zip(groups, cuts, strict=True)
            ]
    for name, (rows, lengths) in pooled.sequences.items():
        offsets = offsets_of(lengths)
        for answer, (a, b) in zip(answers, spans[len(lengths)], strict=True):
            answer.sequences[name] = SequenceOutput(rows[offsets[a] : offsets[b]], lengths[a:b])
    if unknown := pooled._unknown:
        cuts = [spans[len(counts)] for counts in unknown.values()]
        for answer, *own in zip(answers, *cuts, strict=True):
            answer._unknown = {n: unknown[n][a:b] for n, (a, b) in zip(unknown, own, strict=True)}
    return answers


def _spans(sizes: list[int]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(sizes, initial=0)))
