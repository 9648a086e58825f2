"""Released servers ignore traces and requests for timings, and nothing is made up for them."""

from contextlib import ExitStack

import pytest

from shardbag import Client
from tests.compatibility.release import COMMIT, is_in_history, unpacked_release
from tests.support.cluster import router, shard
from tests.tracing.collector import collecting

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not is_in_history(), reason=f"the checkout has no commit {COMMIT}"),
]


def test_a_mixed_fleet_shows_only_what_was_measured(counting_dir, tmp_path):
    def timings_from(front):
        with Client(front.wait_ready().address, 30, local_bytes=0) as client:
            pooled = client.lookup({"sum": [[0, 3]]}, timings=True)
        assert pooled.values.tolist() == [[5, 5]]
        return pooled.timings

    with ExitStack() as stack:
        start = stack.enter_context
        release, collector = start(unpacked_release(tmp_path)), start(collecting())
        env = collector.variables("http/protobuf")
        old = start(release.start("shard", counting_dir, "--index=0", "--shards=2"))
        shards = [old, start(shard(counting_dir, 1, 2, env=env))]
        old_router = start(release.start("router", *[f"--shard={s.address}" for s in shards]))

        (call,) = timings_from(start(router(shards, env=env)))["calls"]
        to_old, to_new = call["calls"]
        assert (to_old["is_answered"], to_old["stages"]) == (True, {})
        assert to_new["stages"].keys() >= {"network", "kernel"}
        (pool,) = collector.wait_for(1, name="shardbag.shard")
        collector.wait_for(4, trace=pool.trace)

        (call,) = timings_from(old_router)["calls"]
        assert (call["is_answered"], call["stages"], call["calls"]) == (True, {}, [])
