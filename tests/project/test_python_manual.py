"""Runs the Python in the README and in docs/python.md against a real cluster."""

import pytest

from shardbag.model.schema import Table
from tests.support.cluster import Cluster
from tests.support.documented import code_blocks
from tests.support.models import Reference, counting_rows

# Every column of row i holds i + 1.
MODEL = Reference(
    [
        Table("user", 10, 16, ("user",), "sum", sharding="table_wise"),
        Table("item", 8, 16, ("history",), "mean", sharding="row_wise"),
        Table("tag", 4, 4, ("tags",), "sum", True, sharding="data_parallel"),
        Table("click", 8, 4, ("clicks",), "none", sharding="row_wise"),
    ],
    counting_rows,
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(MODEL.write(tmp_path_factory.mktemp("models") / "ctr"), 2) as running:
        yield running


def run_examples(page, cluster):
    """Returns the names that they define."""
    names = {}
    for code in code_blocks(page, "python"):
        exec(code.replace("127.0.0.1:50051", cluster.address), names)
    return names


def test_the_readme_runs(cluster):
    pooled = run_examples("../README.md", cluster)["pooled"]
    assert pooled["history"].tolist() == [[4.5] * 16, [0.0] * 16]


def test_the_manual_runs(cluster, capsys):
    names = run_examples("python.md", cluster)
    assert capsys.readouterr().out.splitlines() == ["['user', 'history'] [16, 16] 1", "(2, 16)"]
    assert names["rows"].tolist() == [[6.0] * 4, [7.0] * 4, [6.0] * 4]
    assert names["lengths"].tolist() == [2, 1]
