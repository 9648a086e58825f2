"""A version that one router has served is found through any other."""

import signal
from concurrent.futures import ThreadPoolExecutor

from shardbag import Client
from tests.support.cluster import Cluster, router, wait_until
from tests.support.versions import QUICK


def test_a_router_that_is_late_finds_the_version_that_another_served(history):
    with (
        Cluster(history.path, 2, *QUICK) as up,
        router(up.shards).wait_ready() as late,
        Client(up.address, 30) as first,
        Client(late.address, 30) as second,
        ThreadPoolExecutor() as threads,
    ):
        assert history.check(second) == 1
        for publish in (history.swap, history.update) * 3:
            late.send_signal(signal.SIGSTOP)
            version = publish()
            wait_until(lambda v=version: history.check(first) == v, "the first router has moved")
            lookup = threads.submit(history.check, second, version=version)
            model = threads.submit(second.model, version=version)
            history.check(first)  # Gives those two the time to be sent.
            late.send_signal(signal.SIGCONT)
            assert (lookup.result(), model.result().version) == (version, version)
