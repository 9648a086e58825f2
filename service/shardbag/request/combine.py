"""Many requests as one, and their answer as many again."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import as_unsigned, offsets_of, take_runs
from shardbag.request.batch import JaggedBatch
from shardbag.request.pooled import Pooled, SequenceOutput
from shardbag.request.request import Request


def combine(requests: Sequence[Request]) -> Request:
    """The samples of requests with one signature, in order. Each has at least one sample."""
    first = requests[0]
    *starts, batch_size = accumulate([request.batch_size for request in requests], initial=0)
    parts = [
        _combine_batches([request.parts[part] for request in requests], starts, batch_size)
        for part in range(len(first.parts))
    ]
    return Request(parts, batch_size, first.options)


def _combine_batches(batches: list[JaggedBatch], starts: list[int], size: int) -> JaggedBatch:
    keys = batches[0].keys
    lengths = np.concatenate([batch.lengths.reshape(len(keys), -1) for batch in batches], axis=1)
    counts = np.add.reduceat(lengths, starts, axis=1, dtype=np.int64)  # [key, batch]
    values = np.concatenate([batch.values for batch in batches])

    # A caller may have rewritten its lengths since they were checked. Its surplus ids must not
    # end up in a neighbour's bags.
    totals = [len(batch.values) for batch in batches]
    if counts.sum(axis=0).tolist() != totals or as_unsigned(lengths).max() > len(values):
        raise InvalidRequest("the lengths of a batch no longer match its ids")

    sources = counts.T.cumsum().reshape(len(batches), -1).T - counts
    runs = sources.ravel(), counts.ravel()
    weights = [batch.weights for batch in batches if batch.weights is not None]
    if weights and len(values) and list(map(len, weights)) != totals:
        raise InvalidRequest("the weights of a batch no longer match its ids")
    return JaggedBatch._unchecked(
        keys,
        take_runs(values, *runs),
        lengths.ravel(),
        take_runs(np.concatenate(weights), *runs) if weights else None,
        size,
    )


def separate(pooled: Pooled, requests: Sequence[Request]) -> list[Pooled]:
    """Each one's rows of an answer to `combine(requests)`, in which nothing is missing."""
    keys, dims, values, version = pooled.keys, pooled.dims, pooled.values, pooled.version
    spans = list(pairwise(accumulate([request.batch_size for request in requests], initial=0)))
    uid = pooled._version_uid
    answers = [Pooled(keys[:], dims[:], values[a:b], version, [], {}, None, uid) for a, b in spans]
    for name, (rows, lengths) in pooled.sequences.items():
        offsets = offsets_of(lengths)
        for answer, (a, b) in zip(answers, spans, strict=True):
            answer.sequences[name] = SequenceOutput(rows[offsets[a] : offsets[b]], lengths[a:b])
    return answers
