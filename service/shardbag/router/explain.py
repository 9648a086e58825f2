"""A lookup step by step: id, row, shard, vector, result."""

from collections import Counter
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.context import CallContext
from shardbag.base.errors import InvalidRequest, Unavailable
from shardbag.model.id_policy import SKIPPED
from shardbag.model.keys import RANGE_BITS, mix
from shardbag.model.plan import Piece
from shardbag.request.batch import JaggedBatch
from shardbag.request.json_lookup import check_answer
from shardbag.request.pooled import Floats, Pooled
from shardbag.request.request import Options, Request
from shardbag.router.router import Router
from shardbag.routing.selection import SelectedOutput
from shardbag.transport.admission import Reservation
from shardbag.transport.responder import context_for

MAX_BAGS_AND_IDS = 2048
MAX_VALUES = 2**20


async def explain(router: Router, request: Request, context: CallContext) -> dict[str, Any]:
    """The results are those of a real lookup, and the vectors come from the same version."""
    router.limits.check_sizes(request.largest_batch, request.num_keys, request.num_ids)
    shown = _ids_shown(request)
    if (count := request.num_keys * request.largest_batch + shown.total()) > MAX_BAGS_AND_IDS:
        raise InvalidRequest(f"explain takes {MAX_BAGS_AND_IDS} bags and ids at most, not {count}")
    request.options = request.options._replace(copies=b"")  # It shows what the shards do.
    pooled = await _look_up(router, request, context)
    if not request.parts:
        return {"version": pooled.version, "outputs": []}
    options = request.options._replace(
        version=pooled.version, base=None, dtype="fp32", unpooled=True
    )
    unpooled = Request(request.parts, request.batch_size, options, request.is_variable)
    version = router.cluster.catalog.model_for(options.model).version_for(options)
    route = version.route(request.signature())
    count = sum(shown[output.feature] * output.table.embedding_dim for output in route.outputs)
    if count > MAX_VALUES:
        raise InvalidRequest(f"explain shows {MAX_VALUES} values at most, not {count}")
    rows = await _look_up(router, unpooled, context)
    if not pooled._version_uid == version.model.version_uid == rows._version_uid:
        raise Unavailable(f"version {pooled.version} was replaced meanwhile; ask again")
    vectors = rows.sequences

    outputs = []
    for output in route.outputs:
        name, table = output.name, output.table
        (batch,) = request.parts[output.part]._take([output.key])
        is_unknown = np.zeros(len(batch.values), np.bool_)
        if name in pooled.unknown:
            is_unknown = await _which_are_unknown(router, batch, output, options, context)
        bags = _bags(batch, output, route.pieces[name], vectors[name].values, is_unknown)
        if request.id_kinds and (texts := request.id_kinds.texts.get(output.feature)):
            for step, text in zip(chain.from_iterable(bags), texts, strict=True):
                step["string"] = text
        if name in pooled and request.inverse and output.feature in request.inverse:
            bags = [bags[index] for index in request.inverse[output.feature]]
        results = pooled[name].tolist() if name in pooled else [None] * len(bags)
        samples = [{"ids": ids, "result": sums} for ids, sums in zip(bags, results, strict=True)]
        names = {"name": name, "feature": output.feature, "table": table.name}
        outputs.append(names | {"pooling": table.pooling, "samples": samples})
    return {"version": pooled.version, "outputs": outputs}


def _ids_shown(request: Request) -> Counter[str]:
    """Each key's ids. Inverse indices repeat a bag, so a small request can show very many."""
    shown = Counter[str]()
    for part in request.parts:
        for position, key in enumerate(part.keys):
            lengths = part._lengths_of(position)
            spread = lengths[(request.inverse or {}).get(key, slice(None))]
            shown[key] += int(max(lengths.sum(), spread.sum()))
    return shown


async def _look_up(router: Router, request: Request, context: CallContext) -> Pooled:
    """Each lookup is timed and traced apart, within the explanation's deadline."""
    own, place = context_for(context.seconds, context.request_ids, context.headers), Reservation()
    own.deadline = context.deadline
    try:
        return await router.lookup(lambda: request, 8 * request.num_ids, own, place, check_answer)
    finally:
        place.give_back()


async def _which_are_unknown(
    router: Router,
    batch: JaggedBatch,
    output: SelectedOutput,
    options: Options,
    context: CallContext,
) -> NDArray[np.bool_]:
    """Answers count unknown keys by bag, so each key is sent again in a bag of its own."""
    count, options = len(batch.values), options._replace(tables=(output.table.name,))
    alone = JaggedBatch(batch.keys, batch.values, np.ones(count, np.int32), weights=batch.weights)
    answer = await _look_up(router, Request([alone], count, options), context)
    return (answer._unknown or {}).get(output.name, np.zeros(count, np.int32)) > 0


def _bags(
    batch: JaggedBatch,
    output: SelectedOutput,
    pieces: list[Piece],
    vectors: Floats,
    is_unknown: NDArray[np.bool_],
) -> list[list[dict[str, Any]]]:
    table = output.table
    rows = table.id_policy.rows_of(batch.values, table.num_embeddings).tolist()
    kept_vectors, bags = iter(vectors.tolist()), []
    for start, stop in pairwise(batch.offsets.tolist()):
        steps, by_position = [], iter(output.position_weights)
        for at in range(start, stop):
            step: dict[str, Any] = dict.fromkeys(["id", "row", "shard", "weight", "vector"])
            step["id"] = int(batch.values[at])
            if step["id"] < 0 and table.id_policy.is_unsigned:
                step["unsigned_id"] = step["id"] + 2**64
            if table.keyed:
                step["is_unknown"] = bool(is_unknown[at])
                top = int(mix(batch.values[at : at + 1])[0]) >> RANGE_BITS
                step["shard"] = next(p.shard for p in pieces if p.start <= top < p.stop)
            elif table.id_policy.mapped_by == "shard":  # So the row is not known here.
                step["shard"] = pieces[0].shard
            elif rows[at] != SKIPPED:
                step["row"] = rows[at]
                step["shard"] = next(p.shard for p in pieces if p.start <= rows[at] < p.stop)
            if step["shard"] is not None and not (is_unknown[at] and table.drops_ids):
                step["vector"], step["weight"] = next(kept_vectors), next(by_position, None)
            if table.is_weighted and batch.weights is not None:
                step["weight"] = float(batch.weights[at])
            steps.append(step)
        bags.append(steps)
    return bags
