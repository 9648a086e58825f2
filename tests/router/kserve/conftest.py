from functools import partial

import pytest

from tests.support import kserve
from tests.support.cluster import Cluster, wait_until
from tests.support.versions import QUICK

LIMITS = [f"--max-request-bytes={2**20}", "--max-keys=8", "--max-ids=100000"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def cluster(root):
    with Cluster(kserve.write_models(root), 2, *QUICK, router_arguments=LIMITS) as running:
        yield running
        queued = running.router.metric
        wait_until(lambda: queued("shardbag_queued_requests") == 0, "every place is given back")
        assert queued("shardbag_queued_bytes") == 0
        assert "Traceback" not in running.router.log()


@pytest.fixture(params=["raw", "typed", "json", "binary"])
def wire(request):
    return request.param


@pytest.fixture
def infer(cluster, wire):
    return partial(kserve.infer, cluster.router, wire)
