"""`az://` on Azurite, whose `azurite-blob` must be on PATH, and `gs://` on a stand-in."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from shardbag import Client
from shardbag.store.compact import compact
from shardbag.store.directory import ModelDirectory
from shardbag.store.prune import prune
from tests.deploy.support.azure import azure_variables, azurite
from tests.deploy.support.gcs import FakeGcs, gcs_variables
from tests.deploy.support.storage_proxy import StorageProxy
from tests.store.models import column, read_back, set_row, table, write, write_zeros
from tests.support.cluster import run, serve, wait_until


@pytest.fixture(scope="module", params=["az", "gs"])
def service(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "az":
            with azurite(tmp_path_factory.mktemp("azure"), patch) as port:
                yield SimpleNamespace(scheme="az", port=port, variables=azure_variables)
        else:
            for name in [name for name in os.environ if name.startswith("GOOGLE_")]:
                patch.delenv(name)
            with FakeGcs() as server:
                yield SimpleNamespace(scheme="gs", port=server.port, variables=gcs_variables)


@pytest.fixture
def proxy(service, monkeypatch):
    with StorageProxy(service.port) as proxy:
        for name, value in service.variables(proxy.port).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def url(service, proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return f"{service.scheme}://models/{uuid.uuid4().hex}/ctr"


def test_a_root_is_served_updated_and_rolled_back(url):
    write_zeros(url)
    with (
        serve("--root", url.rpartition("/")[0]) as server,
        Client(server.address, timeout=30, model="ctr") as client,
    ):

        def answers(version, value):
            pooled = client.lookup({"a": [[1]]})
            return (pooled.version, pooled.values[0, 0]) == (version, value)

        assert answers(1, 0)
        set_row(url, 1, 7)
        wait_until(lambda: answers(2, 7), "the update is served")
        assert run("activate", url, 1).returncode == 0
        wait_until(lambda: answers(1, 0), "the rollback is served")


def test_a_version_of_several_parts_comes_back(url, proxy):
    _, rows = write(url, table("big", 80_000, 64))
    assert sum("partNumber" in r.target or "comp=block&" in r.target for r in proxy.requests) == 2
    np.testing.assert_array_equal(read_back(Path(url))["big"], rows["big"])


def test_writers_at_once_lose_nothing_and_prune_removes_the_rest(url):
    write_zeros(url, 8)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(set_row, [url] * 8, range(8), range(1, 9))) == list(range(2, 10))
    directory = ModelDirectory(url)
    newest = compact(directory)
    assert prune(directory, 1, grace_seconds=600) == []
    assert prune(directory, 1) == list(range(1, 10))
    assert (directory.numbers(), directory.files.entries("data")) == ([10], [newest.data.name])
    assert column(url) == list(range(1, 9))


def test_a_lost_reply_to_the_commit_is_read_back(url, proxy):
    write_zeros(url)
    proxy.fail_once("PUT", "manifest", "lose reply")
    assert (set_row(url, 1, 7), ModelDirectory(url).versions()) == (2, [1, 2])


def test_a_poll_downloads_no_manifest_again(url, proxy):
    write_zeros(url)
    (directory := ModelDirectory(url)).wanted()
    proxy.take_requests()
    directory.wanted()
    assert [each.status for each in proxy.take_requests() if not each.is_listing] == [304]
