"""Ways to make a real process fail, and to see what a router makes of it."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from shardbag import JaggedBatch
from shardbag.messages.lookups import encode_request
from shardbag.request.features import make_options, make_request
from shardbag.v1.shards_pb2 import PoolRequest
from shardbag.v1.stream_pb2 import METHOD_LOOKUP, METHOD_POOL
from tests.support.cluster import environment, wait_until


def rigged(directory):
    """Options for a `Process` whose DNS and event loop are controlled from `directory`."""
    paths = [str(Path(__file__).with_name("rigged")), environment()["PYTHONPATH"]]
    return {"fork": False, "env": {"RIG": str(directory), "PYTHONPATH": os.pathsep.join(paths)}}


@contextmanager
def frozen(*processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
        status = psutil.Process(process.popen.pid).status
        wait_until(lambda status=status: status() == psutil.STATUS_STOPPED, "it has stopped")
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def states(router):
    """Each shard address that a router knows, and its state."""
    return {each["address"]: each["state"] for each in router.json("/v1/shards")["replicas"]}


def wait_state(router, process, *wanted):
    what = f"the router sees {process.address} as {' or '.join(wanted)}"
    wait_until(lambda: states(router).get(process.address) in wanted, what)


def lookup_call(features, weights=None):
    """The fields of a `Call` for a router's stream."""
    options = make_options(None)
    request = make_request(features, weights, None, options)
    return {"method": METHOD_LOOKUP, "request": encode_request(request)}


def one_id_bags(key, count):
    return JaggedBatch([key], [1] * count, [1] * count)


def pool_request(router, lengths, ids, slot=0, piece=0):
    """Work for one piece of a shard of the model that `router` serves."""
    cluster = router.json("/v1/shards")
    arrays = {"pieces": [piece], "lengths": lengths, "ids": ids}
    bags = {name: np.array(values, "<i4").tobytes() for name, values in arrays.items()}
    return PoolRequest(
        version_uid=cluster["version_uid"], plan_id=cluster["plan_id"], slot=slot, bags=[bags]
    )


def pool_call(router, lengths, ids):
    """The fields of a `Call` for a shard's stream."""
    return {
        "method": METHOD_POOL,
        "request": pool_request(router, lengths, ids).SerializeToString(),
    }
