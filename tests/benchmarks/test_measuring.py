import asyncio
import os
import shutil
import socket
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.compare import choose, ratios
from benchmarks.kinds import share_longest_bags
from benchmarks.model import Model
from benchmarks.peers import floor, in_process
from benchmarks.processes import BenchmarkError, cpu_seconds, launch, tcp_bytes_received
from benchmarks.rounds import Case, Round, alternate, median, paired_ratio
from benchmarks.system import InProcess, System
from shardbag.loadgen.shapes import HISTORY, Shape
from shardbag.loadgen.workload import Arrays

SHAPE = Shape(rows=(40, 7), ids_per_bag=(3, 1), dim=8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model.of(SHAPE, tmp_path_factory.mktemp("benchmark") / "model")


def test_a_cached_model_is_kept_only_while_its_shape_fits(tmp_path):
    def written(shape):
        return next(Model.of(shape, tmp_path / "model").path.rglob("*.safetensors")).name

    assert written(SHAPE) == written(SHAPE) != written(SHAPE.capped(5))


def test_right_answers_are_timed_and_wrong_ones_are_refused(model):
    async def measure(server):
        async with floor.connect(server, model) as lookup:

            async def swapped(request):
                return np.roll(await lookup(request), 1, axis=0)

            def case(lookup):
                return Case("tiny", System("floor", server, lookup), model, requests, callers=2)

            with pytest.raises(BenchmarkError, match="floor gave a wrong answer on tiny"):
                await alternate([case(swapped)], rounds=1, seconds=0.1)
            return await alternate([case(lookup)], rounds=2, seconds=0.2)

    requests = model.requests(4)
    with launch("benchmarks.peers.floor", model.path) as server:
        server.wait_until_ready()
        [rounds] = asyncio.run(measure(server))
    used = [{role for role, cpu in result.cpu_us.items() if cpu > 0} for result in rounds]
    assert used == [{"caller", "router"}] * 2


def test_sequences_are_checked_feature_by_feature(tmp_path):
    model = Model.of(replace(HISTORY, rows=(40, 9, 5), ids_per_bag=(6, 1, 6), dim=4), tmp_path)
    lookup = in_process.load(model)

    async def swapped(request):
        return (await lookup(request))[::-1]

    def measure(lookup):
        case = Case("tiny", InProcess("gather", lookup), model, model.requests(2), callers=2)
        return asyncio.run(alternate([case], rounds=1, seconds=0.05))

    [[result]] = measure(lookup)
    assert result.cost == result.cpu_us["caller"] > 0
    with pytest.raises(BenchmarkError, match="wrong answer"):
        measure(swapped)


def test_answers_are_checked_as_they_are_after_the_warm_up(model):
    requests, calls = model.requests(4), 0

    async def wrong_once_warm(request):
        nonlocal calls
        calls += 1
        return model.expected(request) + (calls > 2)

    case = Case("tiny", InProcess("late", wrong_once_warm, warmup=0.2), model, requests, callers=1)
    with pytest.raises(BenchmarkError, match="wrong answer"):
        asyncio.run(alternate([case], rounds=1, seconds=0.05))


def test_history_runs_only_on_systems_that_serve_sequences():
    names = [name for _, name in choose(["history"], None, with_triton=True)]
    assert names == [
        "single",
        "in-process",
        "routed",
        "direct",
        "routed-no-local",
        "direct-no-local",
    ]
    assert choose(["history", "lone"], ["stock-grpc"], False) == [("lone", "stock-grpc")]


def test_a_server_that_fails_to_start_shows_its_output():
    with (
        launch("benchmarks.no_such_peer") as server,
        pytest.raises(BenchmarkError, match="No module named"),
    ):
        server.wait_until_ready()


def test_cpu_time_includes_threads_that_have_ended():
    def spin():
        while time.thread_time() < 0.05:
            pass

    before = cpu_seconds([os.getpid()])
    thread = threading.Thread(target=spin)
    thread.start()
    thread.join()
    assert cpu_seconds([os.getpid()]) - before >= 0.05


@pytest.mark.skipif(not shutil.which("ss"), reason="needs iproute2")
def test_tcp_bytes_are_the_payload_received():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
    ):
        before = tcp_bytes_received([os.getpid()])
        sender.sendall(bytes(30_000))
        receiver.recv(30_000, socket.MSG_WAITALL)
        # Other tests' idle connections may get a ping meanwhile.
        assert tcp_bytes_received([os.getpid()]) - before == pytest.approx(30_000, abs=1000)


def test_the_median_round_is_chosen_by_total_cost():
    rounds = [Round({"caller": a, "router": b}, 1, 1, 1) for a, b in [(1, 9), (2, 1), (3, 2)]]
    assert median(rounds) is rounds[2]


def test_a_paired_ratio_compares_costs_of_the_same_round():
    above, below = ([Round({"caller": c}, 1, 1, 1) for c in cs] for cs in ([2, 8, 30], [1, 8, 15]))
    assert paired_ratio(above, below) == 2


def test_both_forms_of_a_ranking_request_share_the_longest_bags():
    request = Arrays(("short", "long"), np.arange(9), np.array([1, 1, 1, 2, 2, 2]), None)
    expanded, once, sizes, inverse = share_longest_bags(request, 1)
    assert expanded.values.tolist() == [0, 1, 2, 3, 4, 3, 4, 3, 4]
    assert (once.values.tolist(), once.lengths.tolist()) == ([0, 1, 2, 3, 4], [1, 1, 1, 2])
    assert (sizes, inverse.tolist()) == ([3, 1], [[0, 1, 2], [0, 0, 0]])


def test_ratios_are_judged_in_the_direction_of_their_goal():
    costs = {"rpc": 300, "single": 90, "routed": 100, "routed-row-wise": 170, "in-process": 30}
    rows = ratios({("medium", name): cost for name, cost in costs.items()})
    assert [(row["systems"], row["ratio"], row["met"]) for row in rows] == [
        ("rpc / routed", 3.0, "yes"),
        ("single / routed", 0.9, "no"),
        ("single / in-process", 3.0, ""),
        ("routed-row-wise / routed", 1.7, "no"),
    ]
