"""A real shard on the GPU's request path. Unless there is a GPU, CPU tensors stand in for it."""

import numpy as np
import pytest

from shardbag import Client
from shardbag.model.schema import Table
from shardbag.transport.channels import SHARD_STREAM
from shardbag.v1.stream_pb2 import CallFrame
from tests.gpu.test_serving import DEVICE, at_start_up
from tests.shards.kernels.backends import needs_fbgemm
from tests.support.cluster import router, shard, wait_until
from tests.support.faults import pool_call
from tests.support.models import Reference
from tests.support.raw import raw_stream
from tests.support.versions import QUICK, History, Traffic

# On CPU tensors, Triton's interpreter is too slow for these replies.
pytestmark = [needs_fbgemm] if DEVICE == "cpu" else []
START_UP = f"""
    import threading, time, torch
    from pathlib import Path
    from shardbag_shards.kernels import choose
    from shardbag_shards.kernels.gpu import device, pooler, watchdog
    from shardbag_shards.server import shard

    if {DEVICE!r} == "cpu":
        choose.choose_gpu = lambda *_: torch.device("cpu")
    usual_errors, usual_block = device.gpu_errors, pooler.GpuPooler._block

    def off_the_loop(on):  # Every CUDA call is made inside this.
        assert threading.current_thread() is not threading.main_thread()
        return usual_errors(on)

    def block_or_hang(*arguments):
        if Path(__file__).with_name("hang").exists():
            watchdog.TICK_SECONDS, shard._EXIT_SECONDS = 0.02, 3
            time.sleep(1000)
        return usual_block(*arguments)

    device.gpu_errors = choose.gpu_errors = off_the_loop
    pooler.GpuPooler._block = block_or_hang
    """


def gpu_shard(model_dir, folder, *arguments):
    env = at_start_up(folder, START_UP)
    return shard(model_dir, 0, 1, f"--device={DEVICE}", *QUICK, *arguments, env=env, fork=False)


@pytest.mark.heavy
def test_replies_of_every_size_then_a_bad_row_and_then_a_kernel_that_hangs(tmp_path):
    tables = [Table(name, 50, 512, (name,), "sum") for name in "ab"]
    model = Reference(tables)
    with (
        gpu_shard(model.write(tmp_path / "model"), tmp_path) as server,
        router([server], "--local-bytes=0") as front,
        Client(front.address, timeout=100, local_bytes=0) as client,
    ):
        server.wait_ready()
        front.wait_ready()
        random = np.random.default_rng(0)
        # A shared frame, one of its own and several; sums, and with one id a bag stored rows.
        for size, longest in [(3, 4), (300, 4), (4000, 12), (3, 1), (5000, 1)]:
            features, _ = model.request(random, size, longest=longest)
            model.check(client.lookup(features), features)
        assert server.metric("shardbag_shard_gpu_row_bytes") == 2 * 50 * 512 * 4
        # Rows are checked as they are copied for the GPU, and that is cut into chunks.
        lengths, ids = [1] * 40_000, [0] * 39_999
        with raw_stream(server.address, SHARD_STREAM) as stream:
            for bad in (50, -1):
                ((reply, _),) = stream.call(pool_call(front, lengths, [*ids, bad]))
                assert reply.error.startswith(f"row {bad} is outside this shard's piece of table")

            # The call keeps the drain waiting, and its thread would keep the process from ending.
            (tmp_path / "hang").touch()
            stream.write(CallFrame(calls=[pool_call(front, [1], [0])]))
            assert any(stream.read().draining for _ in range(10))
            assert server.request("/readyz")[0] == 503
            assert server.popen.wait(20) == 1
        assert "the GPU has not finished its work" in server.log()


@needs_fbgemm
@pytest.mark.heavy
def test_swaps_and_updates_with_room_for_part_of_one_version(tmp_path):
    history = History(tmp_path / "model")
    with (
        gpu_shard(history.path, tmp_path, "--gpu-memory=2100") as server,
        router([server]) as front,
    ):

        def on_gpu():  # Two of the three tables fit, and no piece of a second version.
            size = server.metric("shardbag_shard_gpu_row_bytes")
            assert size <= 2100
            return size

        server.wait_ready()
        front.wait_ready()
        with Traffic(history, front.address, local_bytes=0) as traffic:
            for publish in (history.update, history.swap, history.update, history.swap):
                traffic.reach(publish(), answers=5)
                wait_until(lambda: on_gpu() == 2048, "the GPU is full")
        served = "2.0 KiB of 3.0 KiB are on"
        wait_until(lambda: server.log().count(served) >= 3, "each version has had the GPU")
