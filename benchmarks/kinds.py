"""Variable-batch requests against their expanded form, and a sequence table beside `single`."""

import argparse
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.model import CACHE, Model, dlrm
from benchmarks.peers import front
from benchmarks.processes import launch
from benchmarks.rounds import Case, alternate, figures, in_pairs, paired_ratio
from benchmarks.system import (
    LOCAL_WARMUP,
    MODES,
    Lookup,
    System,
    batch_of,
    both_modes,
    open_client,
    serve,
)
from shardbag import AsyncClient, JaggedBatch
from shardbag.loadgen.shapes import Shape
from shardbag.loadgen.workload import Arrays

CANDIDATES, RANKING_CALLERS, SHARED_FEATURES = 256, 4, 13
VARIABLE_BATCH_GOAL = 0.6

SEQUENCE_IDS, SEQUENCE_DIM = 100, 128
# Batch size and callers.
SEQUENCE_LOADS = {"1 x 1": (1, 1), "32 x 8": (32, 8)}


class Ranking(NamedTuple):
    """One request in both forms."""

    expanded: Arrays
    once: Arrays
    batch_size_per_key: list[int]
    inverse_indices: NDArray[np.int64]


def share_longest_bags(request: Arrays, count: int) -> Ranking:
    """Give every sample the first one's bags of the `count` features with the longest bags."""
    lengths = request.lengths.reshape(len(request.keys), -1)
    samples, totals = lengths.shape[1], lengths.sum(axis=1)
    shared = set(np.argsort(-totals, kind="stable")[:count].tolist())
    sizes = [1 if key in shared else samples for key in range(len(request.keys))]
    bags = [each[:size] for each, size in zip(lengths, sizes, strict=True)]
    by_key = np.split(request.values, totals.cumsum()[:-1])
    ids = [values[: kept.sum()] for values, kept in zip(by_key, bags, strict=True)]

    def expand(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate(
            [np.tile(a, samples // n) for a, n in zip(arrays, sizes, strict=True)]
        )

    return Ranking(
        Arrays(request.keys, expand(ids), expand(bags), None),
        Arrays(request.keys, np.concatenate(ids), np.concatenate(bags), None),
        sizes,
        np.arange(samples) % np.array(sizes)[:, None],
    )


def _send_once(client: AsyncClient, rankings: list[Ranking]) -> Lookup:
    """Takes the expanded request, against which answers are checked, and sends its other form."""
    by_identity = {id(ranking.expanded): ranking for ranking in rankings}

    async def lookup(request: Arrays) -> NDArray[Any]:
        _, once, sizes, inverse = by_identity[id(request)]
        batch = JaggedBatch(
            once.keys, once.values, once.lengths, batch_size_per_key=sizes, inverse_indices=inverse
        )
        return (await client.lookup(batch)).values

    return lookup


async def variable_batch(options: argparse.Namespace) -> dict[str, list[Row]]:
    model = dlrm(options.max_rows)
    rankings = [share_longest_bags(each, SHARED_FEATURES) for each in model.requests(CANDIDATES)]
    requests = [ranking.expanded for ranking in rankings]
    cases = []
    async with contextlib.AsyncExitStack() as stack:
        # Local tables would hide what sending a bag once saves.
        server = stack.enter_context(serve(model, 2, local=False))
        for plain in await stack.enter_async_context(both_modes(server, local=False)):
            client = await stack.enter_async_context(
                open_client(server, plain.name == "direct", local=False)
            )
            once = System(plain.name, server, _send_once(client, rankings))
            cases.append(Case("expanded", plain, model, requests, RANKING_CALLERS))
            cases.append(Case("variable-batch", once, model, requests, RANKING_CALLERS))
        measured = await alternate(cases, options.rounds, options.seconds)
    rows, ratios = in_pairs(cases, measured, "form", VARIABLE_BATCH_GOAL)
    title = (
        f"dlrm ranking, with {SHARED_FEATURES} features the same for all {CANDIDATES} candidates, "
        "and local tables off"
    )
    return {title: rows, "CPU of the variable-batch form, over that of the expanded one": ratios}


def _send_sequence(client: AsyncClient) -> Lookup:
    async def lookup(request: Arrays) -> NDArray[Any]:
        sequence = (await client.lookup(batch_of(request))).sequences[request.keys[0]]
        return sequence.values.reshape(len(sequence.lengths), -1)

    return lookup


async def sequence(options: argparse.Namespace) -> dict[str, list[Row]]:
    shape = Shape((options.max_rows,), (SEQUENCE_IDS,), SEQUENCE_DIM, pooling="none")
    model = Model.of(shape, CACHE / f"sequence-{options.max_rows}")
    async with contextlib.AsyncExitStack() as stack:
        peer = stack.enter_context(launch("benchmarks.peers.single", model.path))
        ours = {s: stack.enter_context(serve(model, 2, s)) for s in options.shardings}
        peer.wait_until_ready()
        systems = [
            System("single", peer, await stack.enter_async_context(front.connect(peer, model)))
        ]
        for sharding, server in ours.items():
            server.wait_until_ready()
            for mode in MODES:
                client = await stack.enter_async_context(open_client(server, mode == "direct"))
                systems.append(
                    System(f"{mode}, {sharding}", server, _send_sequence(client), LOCAL_WARMUP)
                )
        pools = {load: model.requests(size) for load, (size, _) in SEQUENCE_LOADS.items()}
        cases = [
            Case(load, system, model, pools[load], callers)
            for load, (_, callers) in SEQUENCE_LOADS.items()
            for system in systems
        ]
        measured = await alternate(cases, options.rounds, options.seconds)
    single = dict(zip(SEQUENCE_LOADS, measured[:: len(systems)], strict=True))
    return {
        f"One sequence table on two shards, {SEQUENCE_IDS} ids a sample": [
            {"batch x callers": case.load, "system": case.system.name}
            | figures(rounds)
            | {"single / this": paired_ratio(single[case.load], rounds)}
            for case, rounds in zip(cases, measured, strict=True)
        ]
    }


def main() -> None:
    flags = harness.parser(__doc__)
    shardings = ["table_wise", "row_wise"]
    flags.add_argument(
        "--shardings", nargs="+", choices=shardings, default=shardings[:1], help="of the sequence"
    )
    harness.run_parts("kinds", flags, {"variable-batch": variable_batch, "sequence": sequence})


if __name__ == "__main__":
    main()
