"""shardbag on two shards beside its peers: CPU per request, summed over every process."""

import argparse
import contextlib
from dataclasses import asdict

from benchmarks import harness, system
from benchmarks.chart import draw
from benchmarks.harness import Row
from benchmarks.model import Model, dlrm
from benchmarks.peers import floor, front, triton
from benchmarks.processes import Server, launch
from benchmarks.rounds import Case, alternate, figures, median
from benchmarks.system import Lookup, System

# Batch size and callers.
LOADS = {"lone": (1, 1), "concurrent": (1, 32), "medium": (32, 8), "ranking": (256, 4)}
PEERS = ("single", "rpc", "triton", "floor")
# Unless they are asked for by name, these run on one load only.
VARIANTS = {
    "routed-fp16": "ranking",
    "direct-fp16": "ranking",
    "routed-row-wise": "medium",
    "direct-row-wise": "medium",
}
SYSTEMS = (*PEERS, "routed", "direct", *VARIANTS)

# The least that a peer's CPU per request should be, as a multiple of ours.
GOALS = {
    ("rpc", "routed"): {"lone": 2.5, "concurrent": 15, "medium": 2.5, "ranking": 1.5},
    ("single", "routed"): {"lone": 0.7, "concurrent": 5, "medium": 1.0, "ranking": 0.9},
    ("single", "direct"): {"lone": 1.0, "concurrent": 10, "medium": 1.5, "ranking": 1.2},
    ("single", "routed-fp16"): {"ranking": 1.2},
}
# The most that row-wise should cost, as a multiple of table-wise.
CEILINGS = {
    ("routed-row-wise", "routed"): {"medium": 1.6},
    ("direct-row-wise", "direct"): {"medium": 1.6},
}


async def compare(options: argparse.Namespace) -> None:
    names = options.systems or [name for name in SYSTEMS if options.triton or name != "triton"]
    wanted = [
        (load, name)
        for load in dict.fromkeys(options.loads)
        for name in dict.fromkeys(names)
        if options.systems or VARIANTS.get(name, load) == load
    ]
    harness.say("Preparing the model and starting the servers")
    model = dlrm(options.max_rows)
    requests = {load: model.requests(LOADS[load][0]) for load in options.loads}
    async with contextlib.AsyncExitStack() as stack:
        systems = await _start(list(dict.fromkeys(name for _, name in wanted)), model, stack)
        cases = [
            Case(load, systems[name], model, requests[load], callers=LOADS[load][1])
            for load, name in wanted
        ]
        measured = await alternate(cases, options.rounds, options.seconds)

    rounds = dict(zip(wanted, measured, strict=True))
    costs = {case: median(results).cost for case, results in rounds.items()}
    sections = {
        "CPU per request, in the median round": [
            {"load (batch x callers)": _title(load), "system": name} | figures(rounds[load, name])
            for load, name in wanted
        ],
        "Ratios of CPU per request": ratios(costs),
    }
    every_round = {" ".join(case): list(map(asdict, rounds[case])) for case in wanted}
    harness.publish("compare", options.out, sections, rounds=every_round)
    draw({(_title(load), name): median(rounds[load, name]) for load, name in wanted}, options.out)


async def _start(
    names: list[str], model: Model, stack: contextlib.AsyncExitStack
) -> dict[str, System]:
    servers: dict[str, Server] = {}
    for kind in dict.fromkeys(map(_server_kind, names)):
        if kind == "triton":
            servers[kind] = stack.enter_context(triton.launch(model))
        elif kind in PEERS:
            servers[kind] = stack.enter_context(launch(f"benchmarks.peers.{kind}", model.path))
        else:
            servers[kind] = stack.enter_context(system.serve(model, 2, kind))
    for server in servers.values():
        server.wait_until_ready()
    systems = {}
    for name in names:
        server = servers[_server_kind(name)]
        lookup = await stack.enter_async_context(_connect(name, server, model))
        systems[name] = System(name, server, lookup)
    return systems


def _server_kind(name: str) -> str:
    if name in PEERS:
        return name
    return "row_wise" if name.endswith("row-wise") else "table_wise"


def _connect(
    name: str, server: Server, model: Model
) -> contextlib.AbstractAsyncContextManager[Lookup]:
    if name == "triton":
        return triton.connect(server)
    if name in PEERS:
        return floor.connect(server, model) if name == "floor" else front.connect(server)
    direct = name.startswith("direct")
    return system.connect(server, direct, "fp16" if name.endswith("fp16") else "fp32")


def _title(load: str) -> str:
    batch_size, callers = LOADS[load]
    return f"{load} ({batch_size} x {callers})"


def ratios(costs: dict[tuple[str, str], float]) -> list[Row]:
    """A row for each goal whose two systems were measured."""
    rows = []
    for (above, below), goals in (GOALS | CEILINGS).items():
        for load, goal in goals.items():
            if (load, above) in costs and (load, below) in costs:
                ratio = costs[load, above] / costs[load, below]
                at_most = (above, below) in CEILINGS
                rows.append(
                    {
                        "systems": f"{above} / {below}",
                        "load": load,
                        "ratio": ratio,
                        "goal": f"at {'most' if at_most else 'least'} {goal:g}",
                        "met": "yes" if (ratio <= goal if at_most else ratio >= goal) else "no",
                    }
                )
    return rows


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS), help="to run")
    flags.add_argument("--systems", nargs="+", choices=SYSTEMS, help="to run on every load")
    flags.add_argument("--triton", action="store_true", help="add Triton Inference Server")
    options = flags.parse_args()
    harness.run(lambda: compare(options))


if __name__ == "__main__":
    main()
