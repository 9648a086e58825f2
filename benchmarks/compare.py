"""shardbag on two shards beside its peers: CPU per request, summed over every process."""

import argparse
import contextlib
from dataclasses import asdict
from typing import Literal

from benchmarks import harness, system
from benchmarks.chart import draw
from benchmarks.harness import Row
from benchmarks.model import Model, dlrm, history
from benchmarks.peers import floor, front, in_process, stock_grpc, triton
from benchmarks.processes import BenchmarkError, Server, launch
from benchmarks.rounds import Case, alternate, at_most, figures, median, wire_bytes
from benchmarks.system import LOCAL_WARMUP, InProcess, Lookup, System

# The model, the batch size and the callers.
LOADS = {
    "lone": (dlrm, 1, 1),
    "concurrent": (dlrm, 1, 32),
    "medium": (dlrm, 32, 8),
    "ranking": (dlrm, 256, 4),
    "history": (history, 1, 2),
}
PEERS = ("single", "rpc", "triton", "floor")
# Unless they are asked for by name, these run on some loads only.
VARIANTS = {
    "routed-no-local": ("medium", "ranking", "history"),
    "direct-no-local": ("medium", "ranking", "history"),
    "stock-grpc": ("medium", "ranking"),
    "routed-fp16": ("ranking",),
    "direct-fp16": ("ranking",),
    "routed-row-wise": ("medium",),
    "direct-row-wise": ("medium",),
}
SYSTEMS = (*PEERS, "in-process", "routed", "direct", *VARIANTS)
POOLED_ONLY = ("rpc", "triton", "floor", "stock-grpc")
# With so many cases, rounds are shorter than in the other benchmarks.
SECONDS = 0.3

# The least that a peer's CPU per request should be, as a multiple of ours. For lone, and with
# local tables off, that is the least that the first release gave. None: shown, but not judged.
GOALS: dict[tuple[str, str], dict[str, float | None]] = {
    ("rpc", "routed"): {"concurrent": 2, "medium": 2, "ranking": 2},
    ("single", "routed"): {
        "lone": 0.5,
        "concurrent": 7,
        "medium": 1.7,
        "ranking": 1.4,
        "history": 1.0,
    },
    ("single", "direct"): {
        "lone": 0.8,
        "concurrent": 10,
        "medium": 2.3,
        "ranking": 1.8,
        "history": 1.5,
    },
    ("single", "routed-no-local"): {"medium": 0.9, "ranking": 0.7, "history": 0.3},
    ("single", "direct-no-local"): {"medium": 1.4, "ranking": 1.0, "history": 0.4},
    ("single", "stock-grpc"): dict.fromkeys(LOADS),
    ("single", "routed-fp16"): dict.fromkeys(LOADS),
    ("single", "direct-fp16"): dict.fromkeys(LOADS),
    ("single", "in-process"): dict.fromkeys(LOADS),
}
# The most that row-wise should cost, as a multiple of table-wise.
CEILINGS: dict[tuple[str, str], dict[str, float | None]] = {
    ("routed-row-wise", "routed"): {"medium": 1.6},
    ("direct-row-wise", "direct"): {"medium": 1.6},
}
# The most megabytes that one request should put on the wire, over all hops.
WIRE_GOALS = {
    "ranking": {"routed": 2.7, "direct": 1.35},
    "history": {"routed": 13.2, "direct": 6.6},
}
_NO_GOAL = {"goal": "", "met": ""}


def choose(loads: list[str], named: list[str] | None, with_triton: bool) -> list[tuple[str, str]]:
    """The pairs of a load and a system to measure."""
    names = named or [name for name in SYSTEMS if with_triton or name != "triton"]
    return [
        (load, name)
        for load in dict.fromkeys(loads)
        for name in dict.fromkeys(names)
        if named or load in VARIANTS.get(name, LOADS)
        if load != "history" or name not in POOLED_ONLY
    ]


async def compare(options: argparse.Namespace) -> None:
    wanted = choose(options.loads, options.systems, options.triton)
    if not wanted:
        raise BenchmarkError(f"history does not run on {', '.join(POOLED_ONLY)}")
    harness.say("Preparing the models and starting the servers")
    makers = {load: LOADS[load][0] for load, _ in wanted}
    made = {make: make(options.max_rows) for make in set(makers.values())}
    models = {load: made[make] for load, make in makers.items()}
    requests = {load: model.requests(LOADS[load][1]) for load, model in models.items()}
    async with contextlib.AsyncExitStack() as stack:
        systems = await _start([(models[load], name) for load, name in wanted], stack)
        cases = [
            Case(load, systems[models[load], name], models[load], requests[load], LOADS[load][2])
            for load, name in wanted
        ]
        measured = await alternate(cases, options.rounds, options.seconds)
        on_wire = [
            await _wire_row(case, options.seconds / 2)
            for case in cases
            if case.load in WIRE_GOALS and isinstance(case.system, System)
        ]

    rounds = dict(zip(wanted, measured, strict=True))
    costs = {case: median(results).cost for case, results in rounds.items()}
    sections = {
        "CPU per request, in the median round": [
            {"load (batch x callers)": _title(load), "system": name} | figures(rounds[load, name])
            for load, name in wanted
        ],
        "Ratios of CPU per request": ratios(costs),
        "Bytes on the wire per request, over all hops": on_wire,
    }
    every_round = {" ".join(case): list(map(asdict, rounds[case])) for case in wanted}
    harness.publish("compare", options.out, sections, rounds=every_round)
    draw({(_title(load), name): median(rounds[load, name]) for load, name in wanted}, options.out)


async def _wire_row(case: Case, seconds: float) -> Row:
    megabytes = sum((await wire_bytes(case, seconds)).values()) / 1e6
    goal = WIRE_GOALS[case.load].get(case.system.name)
    row: Row = {"load": case.load, "system": case.system.name, "MB": megabytes}
    return row | (_NO_GOAL if goal is None else at_most(megabytes, goal))


async def _start(
    wanted: list[tuple[Model, str]], stack: contextlib.AsyncExitStack
) -> dict[tuple[Model, str], System | InProcess]:
    kinds = dict.fromkeys(
        (model, _server_kind(name)) for model, name in wanted if name != "in-process"
    )
    servers = {(model, kind): stack.enter_context(_launch(model, kind)) for model, kind in kinds}
    for server in servers.values():
        server.wait_until_ready()
    systems: dict[tuple[Model, str], System | InProcess] = {}
    for model, name in dict.fromkeys(wanted):
        if name == "in-process":
            systems[model, name] = InProcess(name, in_process.load(model))
            continue
        kind = _server_kind(name)
        server = servers[model, kind]
        lookup = await stack.enter_async_context(_connect(name, server, model))
        warmup = 0.0 if kind in (*PEERS, "no-local") else LOCAL_WARMUP
        systems[model, name] = System(name, server, lookup, warmup)
    return systems


def _server_kind(name: str) -> str:
    if name in PEERS:
        return name
    if name.endswith("no-local"):
        return "no-local"
    return "row_wise" if name.endswith("row-wise") else "table_wise"


def _launch(model: Model, kind: str) -> contextlib.AbstractContextManager[Server]:
    if kind == "triton":
        return triton.launch(model)
    if kind in PEERS:
        return launch(f"benchmarks.peers.{kind}", model.path)
    if kind == "no-local":
        return system.serve(model, 2, local=False)
    return system.serve(model, 2, kind)


def _connect(
    name: str, server: Server, model: Model
) -> contextlib.AbstractAsyncContextManager[Lookup]:
    if name == "triton":
        return triton.connect(server)
    if name in PEERS:
        return floor.connect(server, model) if name == "floor" else front.connect(server, model)
    if name == "stock-grpc":
        return stock_grpc.connect(server)
    halved = name.endswith("fp16") or model.schema.tables[0].dtype == "fp16"
    dtype: Literal["fp32", "fp16"] = "fp16" if halved else "fp32"
    direct, local = name.startswith("direct"), not name.endswith("no-local")
    return system.connect(server, direct, dtype, local=local)


def _title(load: str) -> str:
    _, batch_size, callers = LOADS[load]
    return f"{load} ({batch_size} x {callers})"


def ratios(costs: dict[tuple[str, str], float]) -> list[Row]:
    """A row for each goal whose two systems were measured."""
    rows = []
    for (above, below), goals in (GOALS | CEILINGS).items():
        for load, goal in goals.items():
            if (load, above) not in costs or (load, below) not in costs:
                continue
            ratio = costs[load, above] / costs[load, below]
            row: Row = {"systems": f"{above} / {below}", "load": load, "ratio": ratio}
            if goal is None:
                row |= _NO_GOAL
            elif (above, below) in CEILINGS:
                row |= at_most(ratio, goal)
            else:
                row |= {"goal": f"at least {goal:g}", "met": "yes" if ratio >= goal else "no"}
            rows.append(row)
    return rows


def main() -> None:
    flags = harness.parser(__doc__)
    flags.set_defaults(seconds=SECONDS)
    flags.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS), help="to run")
    flags.add_argument("--systems", nargs="+", choices=SYSTEMS, help="to run on every load")
    flags.add_argument("--triton", action="store_true", help="add Triton Inference Server")
    options = flags.parse_args()
    harness.run(lambda: compare(options))


if __name__ == "__main__":
    main()
