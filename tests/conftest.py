import pytest

from shardbag import Client
from shardbag.model.schema import Table
from tests.support.cluster import Cluster
from tests.support.models import Reference, counting_rows
from tests.support.versions import History

# Every column of row i holds i + 1. The weighted table comes first, and its output last.
COUNTING = Reference(
    [
        Table("scored", 10, 2, ("tags", "both"), "sum", True, sharding="row_wise"),
        Table("sums", 4, 2, ("sum",), "sum", sharding="row_wise"),
        Table("means", 4, 2, ("mean",), "mean", sharding="row_wise"),
        Table("big", 1000, 3, ("shared", "big"), "sum", sharding="table_wise"),
        Table("other", 900, 3, ("shared",), "mean", sharding="table_wise"),
        Table("copied", 10, 1, ("copied", "both"), "sum", sharding="data_parallel"),
    ],
    counting_rows,
)


@pytest.fixture(scope="session")
def counting():
    return COUNTING


@pytest.fixture(scope="session")
def counting_dir(tmp_path_factory):
    return COUNTING.write(tmp_path_factory.mktemp("models") / "ctr")


@pytest.fixture(scope="module")
def cluster(counting_dir):
    with Cluster(counting_dir, 2) as running:
        yield running


@pytest.fixture(params=["routed", "direct"])
def mode(request):
    """Client options for each way to the shards."""
    return {"direct": request.param == "direct", "timeout": 30}


@pytest.fixture
def client(cluster, mode):
    with Client(cluster.address, **mode) as connected:
        yield connected


@pytest.fixture
def history(tmp_path):
    return History(tmp_path / "model")
