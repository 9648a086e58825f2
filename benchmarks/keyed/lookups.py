"""dlrm with keyed tables, beside the same rows in exact tables and in Redis."""

import argparse
import contextlib
from itertools import product

from benchmarks.compare import LOADS
from benchmarks.harness import Row
from benchmarks.keyed.model import KeyedModel
from benchmarks.model import CACHE, dlrm
from benchmarks.peers import redis
from benchmarks.rounds import Case, alternate, at_most, figures, paired_ratio
from benchmarks.system import LOCAL_WARMUP, MODES, System, connect, serve

MEASURED = ("medium", "ranking")
# The sharding, and whether clients hold local tables.
SETUPS = {
    "table-wise": ("table_wise", False),
    "table-wise, local tables": ("table_wise", True),
    "row-wise": ("row_wise", False),
}
KEYED_GOAL, REDIS_GOAL = 1.5, 5


async def lookups(options: argparse.Namespace) -> dict[str, list[Row]]:
    exact = dlrm(options.max_rows)
    models = {"exact": exact, "keyed": (keyed := KeyedModel(exact, CACHE / "dlrm-keyed"))}
    systems: dict[tuple[str, str, str], System] = {}
    async with contextlib.AsyncExitStack() as stack:
        servers = {
            (kind, sharding): stack.enter_context(serve(models[kind], 2, sharding, local=False))
            for kind, sharding in product(models, ("table_wise", "row_wise"))
        }
        for setup, mode, kind in product(SETUPS, MODES, models):
            sharding, local = SETUPS[setup]
            (server := servers[kind, sharding]).wait_until_ready()
            lookup = await stack.enter_async_context(connect(server, mode == "direct", local=local))
            systems[setup, mode, kind] = System(mode, server, lookup, LOCAL_WARMUP * local)
        (peer := stack.enter_context(redis.launch())).wait_until_ready()
        lookup = stack.enter_context(redis.connect(peer, keyed))
        systems["redis", "", "keyed"] = System("redis", peer, lookup)

        pools = {(n, k): models[k].requests(LOADS[n][1]) for n, k in product(MEASURED, models)}
        cases = {
            (load, *key): Case(load, system, models[key[2]], pools[load, key[2]], LOADS[load][2])
            for load, (key, system) in product(MEASURED, systems.items())
        }
        measured = await alternate(list(cases.values()), options.rounds, options.seconds)

    rounds, over_exact, under_redis = dict(zip(cases, measured, strict=True)), [], []
    for load, setup, mode in product(MEASURED, SETUPS, MODES):
        row: Row = {"load": load, "setup": setup, "mode": mode}
        ours = rounds[load, setup, mode, "keyed"]
        ratio = paired_ratio(ours, rounds[load, setup, mode, "exact"])
        over_exact.append(row | {"ratio": ratio} | at_most(ratio, KEYED_GOAL))
        if not SETUPS[setup][1]:
            ratio = paired_ratio(rounds[load, "redis", "", "keyed"], ours)
            goal = {"goal": f"at least {REDIS_GOAL}", "met": "yes" if ratio >= REDIS_GOAL else "no"}
            under_redis.append(row | {"ratio": ratio} | goal)
    return {
        "CPU per request, in the median round": [
            dict(zip(("load", "setup", "mode", "ids"), key, strict=True)) | figures(each)
            for key, each in rounds.items()
        ],
        "CPU of a keyed lookup, over that of an exact one": over_exact,
        "CPU of the redis peer, over that of a keyed lookup": under_redis,
    }
