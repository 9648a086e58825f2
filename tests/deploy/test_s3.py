"""A model directory in a real S3 server. Needs SeaweedFS's `weed` on PATH."""

import socket
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import shardbag
from shardbag.base.errors import InvalidModel
from shardbag.model.plan import Piece
from shardbag.model.schema import Schema
from shardbag.store.arrays.update import publish_update
from shardbag.store.backends import bucket as bucket_files
from shardbag.store.backends import retries
from shardbag.store.backends.bucket import BucketDraft
from shardbag.store.compact import compact
from shardbag.store.directory import ModelDirectory
from shardbag.store.lines import keep
from shardbag.store.prune import prune
from shardbag.store.rows import map_pieces
from tests.deploy.support.s3 import HOST, Relay, seaweedfs
from tests.deploy.support.storage_proxy import StorageProxy
from tests.store.models import (
    column,
    flip_bit,
    just_before,
    piece_rows,
    read_back,
    set_row,
    table,
    write,
    write_zeros,
)
from tests.support.cluster import router, run, shard, wait_until

MIB = 2**20
ROWS_A_MIB = MIB // 256


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        seaweedfs(tmp_path_factory.mktemp("s3"), patch) as p,
    ):
        yield p


@pytest.fixture
def url(port, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return f"s3://models/{uuid.uuid4().hex}/ctr"


@pytest.fixture
def proxy(port, monkeypatch):
    with StorageProxy(port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{proxy.port}")
        yield proxy


def write_large(url, mib, seed=0):
    manifest, rows = write(url, table("big", mib * ROWS_A_MIB, 64), seed=seed)
    return manifest, rows["big"]


def test_each_shard_serves_from_about_its_own_share_of_the_bytes(url, port, tmp_path):
    _, rows = write_large(url, 90)
    ids = np.random.default_rng(0).choice(len(rows), 200, replace=False)
    request = {"big": ids[:, None].tolist()}
    with ExitStack() as stack:
        relays = [stack.enter_context(Relay(port)) for _ in range(3)]
        shards = []
        for slot, relay in enumerate(relays):
            env = relay.variables | {"XDG_CACHE_HOME": str(tmp_path / str(slot))}
            shards.append(stack.enter_context(shard(url, slot, 3, "--sharding=row_wise", env=env)))
        front = stack.enter_context(router(shards))
        for process in [*shards, front]:
            process.wait_ready()
        client = stack.enter_context(shardbag.Client(front.address, timeout=30))
        np.testing.assert_array_equal(client.lookup(request).values, rows[ids])

        # 30 MiB, and the rest of the 4 MiB blocks at either end.
        for slot, relay in enumerate(relays):
            [cached] = (tmp_path / str(slot) / "shardbag").iterdir()
            assert 30 * MIB <= relay.downloaded < 38 * MIB
            assert 30 * MIB <= cached.stat().st_blocks * 512 < 38 * MIB

        assert publish_update(url, {"big": (ids, -rows[ids])}) == 2
        wait_until(lambda: client.lookup(request).version == 2, "the update is served")
        np.testing.assert_array_equal(client.lookup(request).values, -rows[ids])
        assert run("activate", url, 1).returncode == 0
        wait_until(lambda: client.lookup(request).version == 1, "the rollback is served")
        np.testing.assert_array_equal(client.lookup(request).values, rows[ids])


def test_downloads_survive_faults_and_only_missing_or_damaged_blocks_are_fetched(
    url, port, tmp_path, monkeypatch
):
    manifest, rows = write_large(url, 16)
    with Relay(port, ["flip", "cut"]) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.variables["AWS_ENDPOINT_URL"])

        def fetched_mib(mib):
            before, piece = relay.downloaded, Piece("big", 0, mib * ROWS_A_MIB, 0)
            mapped = map_pieces(ModelDirectory(url, tmp_path / "cache"), manifest, [piece])
            np.testing.assert_array_equal(
                piece_rows(manifest, mapped, 0, piece), rows[: piece.stop]
            )
            return (relay.downloaded - before) // MIB

        assert fetched_mib(8) >= 12
        assert relay.faults == []
        assert (fetched_mib(8), fetched_mib(16)) == (0, 8)
        flip_bit(next((tmp_path / "cache").iterdir()), 5 * MIB)
        assert fetched_mib(16) == 4


def test_shards_share_a_cache_which_drops_versions_that_none_has_mapped(url, tmp_path):
    (first, rows), (second, _), (third, _) = (write_large(url, 6, seed) for seed in range(3))
    pieces = [Piece("big", start, len(rows), 0) for start in range(4)]

    def load(manifest, piece=pieces[0]):
        return map_pieces(ModelDirectory(url, tmp_path), manifest, [piece])

    with ThreadPoolExecutor(4) as pool:
        held = list(pool.map(load, [first] * 4, pieces))
    [of_first] = tmp_path.iterdir()
    load(second)
    [of_second] = set(tmp_path.iterdir()) - {of_first}
    load(third)
    assert (of_first.exists(), of_second.exists()) == (True, False)
    for index, piece in enumerate(pieces):
        np.testing.assert_array_equal(piece_rows(first, held[index], 0, piece), rows[index:])
    held.clear()
    load(third)
    assert not of_first.exists()


def test_a_damaged_or_missing_object_is_refused(url):
    manifest, files = write_zeros(url), ModelDirectory(url).files
    content = bytearray(files.read(manifest.data_path))
    content[manifest.data.extents["a"].offset] ^= 1
    for stored, message in (content, "is corrupt: rows 0 to 4"), (content[:-1], "is truncated"):
        files.store.put(manifest.data_path, bytes(stored))
        with pytest.raises(InvalidModel, match=message):
            read_back(url)
    files.store.delete(manifest.data_path)
    with pytest.raises(InvalidModel, match=f"cannot read {url}/{manifest.data_path}"):
        read_back(url)


def test_a_failed_import_adds_nothing(url):
    with pytest.raises(InvalidModel, match="has 5 rows, but 4 were given"):
        ModelDirectory(url).publish(Schema((table("a"),)), lambda _: [np.ones((4, 16), "u1")])
    assert ModelDirectory(url).files.store.list().collect() == []


def test_publishing_compacting_and_pruning_at_once_lose_nothing(url):
    write_zeros(url, 12)
    directory = ModelDirectory(url)
    with ThreadPoolExecutor(3) as pool:
        updates = [pool.submit(set_row, url, row, row + 1) for row in range(12)]
        while not all(update.done() for update in updates):
            compact(directory)
            prune(directory, 1)
    assert len({update.result() for update in updates}) == 12
    compact(directory)
    prune(directory, 1)
    newest = directory.newest()
    assert (directory.versions(), newest.name) == ([newest.version], "ctr")
    assert directory.files.entries("data") == [newest.data.name]
    assert column(url) == list(range(1, 13))


def test_activations_at_once_each_get_an_epoch(url):
    write_zeros(url)
    with ThreadPoolExecutor(4) as pool:
        done = sorted(pool.map(lambda _: ModelDirectory(url).activate(1), range(8)))
    assert [activation.epoch for activation in done] == list(range(1, 9))


def test_prune_spares_a_stalled_publisher_until_it_counts_as_abandoned(url, monkeypatch):
    write_zeros(url)
    directory = ModelDirectory(url)

    def overtake():
        set_row(url, 1, 7)
        compact(directory)
        prune(directory, 1)

    just_before(monkeypatch, BucketDraft, "commit", overtake)
    assert set_row(url, 2, 8) == 4
    assert column(url) == [0, 7, 8, 0, 0]

    monkeypatch.setattr(bucket_files, "ABANDONED_SECONDS", -1)
    just_before(monkeypatch, BucketDraft, "commit", lambda: prune(directory, 1))
    with pytest.raises(InvalidModel, match="took it for abandoned; nothing was added"):
        set_row(url, 3, 9)
    assert (directory.versions(), len(directory.files.entries("data"))) == ([3, 4], 2)


def test_a_download_of_the_bucket_is_a_model_directory(url, tmp_path):
    write_zeros(url)
    set_row(url, 1, 7)
    files, copy = ModelDirectory(url).files, tmp_path / "copy"
    for each in files.store.list().collect():
        (copy / each["path"]).parent.mkdir(parents=True, exist_ok=True)
        (copy / each["path"]).write_bytes(files.read(each["path"]))
    assert column(copy, compact(ModelDirectory(copy)).version) == [0, 7, 0, 0, 0]
    assert prune(ModelDirectory(copy), 1) == [1, 2]
    assert list((copy / "data").iterdir()) == []


def test_the_commands_take_a_url_and_fail_in_one_line(url):
    assert run("compact", url).stderr == f"error: the model directory {url} does not exist\n"
    write_zeros(url)
    set_row(url, 1, 7)
    assert run("compact", url).stdout == "Wrote the full version 3.\n"
    assert run("prune", url, "--keep=1").stdout == "Removed: 1-2. Kept: 3.\n"
    assert "every row checked" in run("inspect", url, "--check").stdout
    refused = run("activate", url, 3, env={"AWS_SECRET_ACCESS_KEY": "mistyped"})
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert refused.stderr.endswith("(SignatureDoesNotMatch)\n")


def test_writers_wait_out_half_a_minute_of_503_while_shards_serve_and_report_it(url, proxy):
    write_zeros(url)
    with shard(url, 0, 1) as held, router([held]) as front, ThreadPoolExecutor(2) as pool:
        front.wait_ready()

        def problem():
            return front.json("/v1/shards")["replicas"][0]["status"]["problem"]

        # The outage begins in the middle of an upload.
        proxy.fail_once("PUT", "partNumber", 503, then=lambda: proxy.go_down(30))
        upload = pool.submit(write_large, url + "-large", 20)
        wait_until(lambda: proxy.down_until, "the outage begins")
        update = pool.submit(set_row, url, 1, 7)
        assert "SlowDown" in wait_until(problem, "a poll reports the outage", 15)
        with shardbag.Client(front.address, timeout=30) as client:
            while (pooled := client.lookup({"a": [[1]]})).version == 1:
                assert pooled.values[0, 0] == 0
                assert time.monotonic() < proxy.down_until + 30
                time.sleep(0.1)
        assert (update.result(), pooled.values[0, 0]) == (2, 7)
        assert time.monotonic() > proxy.down_until
        wait_until(lambda: not problem(), "the report ends")
        rows = upload.result()[1]
        np.testing.assert_array_equal(read_back(url + "-large")["big"], rows)


@pytest.mark.parametrize("fault", ["lose reply", "lose request", 500, 409])
def test_a_write_that_meets_a_fault_happens_exactly_once(url, proxy, fault):
    write_zeros(url)
    directory = ModelDirectory(url)
    for row, target in enumerate(["/drafts/", "/data/", "manifest.json"]):
        proxy.fail_once("PUT", target, fault)
        assert set_row(url, row, 7) == row + 2
    proxy.fail_once("PUT", "/activations/", fault)
    assert directory.activate(4).epoch == directory.records.latest().number == 1
    assert (directory.versions(), column(url)) == ([1, 2, 3, 4], [7, 7, 7, 0, 0])
    assert directory.files.floors() == []


def test_an_update_whose_lost_commit_was_overtaken_takes_the_next_number(url, proxy):
    write_zeros(url)
    proxy.fail_once("PUT", "manifest.json", "lose request", then=lambda: set_row(url, 0, 5))
    assert (set_row(url, 1, 7), column(url)) == (3, [5, 7, 0, 0, 0])


def test_an_upload_whose_last_reply_is_lost_is_complete(url, proxy):
    proxy.fail_once("POST", "uploadId", "lose reply")
    _, rows = write_large(url, 20)
    np.testing.assert_array_equal(read_back(url)["big"], rows)


def test_a_commit_that_cannot_be_read_back_says_so_unless_it_was_refused(url, proxy, monkeypatch):
    write_zeros(url)
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0.5)
    proxy.fail_once("PUT", "manifest.json", 403)
    with pytest.raises(InvalidModel, match=r"^cannot write .*2/manifest\.json: .*403"):
        set_row(url, 1, 7)
    proxy.fail_once("PUT", "manifest.json", "lose reply", then=lambda: proxy.go_down(60))
    with pytest.raises(InvalidModel, match=r"outcome is unknown.*2/manifest\.json"):
        set_row(url, 1, 7)
    proxy.go_down(0)
    assert column(url) == [0, 7, 0, 0, 0]


def test_a_store_that_ignores_if_none_match_is_read_but_not_written(url, proxy):
    write_zeros(url)
    write_zeros(url)
    bucket = ModelDirectory("s3://models").files.store

    def make_way(method, target):
        """The header is signed, and so cannot be dropped. This has the same effect."""
        if method == "PUT":
            bucket.delete(target.removeprefix("/models/"))

    proxy.fault = make_way
    for write_to in (
        write_zeros,
        lambda url: set_row(url, 1, 7),
        lambda url: ModelDirectory(url).activate(1),
        lambda url: prune(ModelDirectory(url), 1),
    ):
        with pytest.raises(InvalidModel, match="ignores If-None-Match"):
            write_to(url)
    directory = ModelDirectory(url)
    assert (directory.versions(), directory.wanted().epoch, column(url)) == ([1, 2], 0, [0] * 5)
    assert (directory.files.floors(), len(directory.files.entries("data"))) == ([], 2)


def test_prune_does_not_take_an_outage_for_the_end_of_a_kept_line(url, proxy, monkeypatch):
    for _ in range(3):
        write_zeros(url)
    keep(ModelDirectory(url), 2)
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0)
    proxy.fault = lambda method, target: 503 if method == "GET" and "/2/" in target else None
    with pytest.raises(InvalidModel, match="SlowDown"):
        prune(ModelDirectory(url), 1)
    assert ModelDirectory(url).versions() == [1, 2, 3]


def test_an_endpoint_that_has_never_answered_is_not_waited_for(url, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{unused.getsockname()[1]}")
        with pytest.raises(InvalidModel, match="cannot list"):
            ModelDirectory(url).wanted()


def test_a_shard_downloads_each_manifest_once_and_lists_a_few_times(url, proxy):
    write_zeros(url)
    for value in range(100):
        set_row(url, 1, value)
    proxy.take_requests()
    with shard(url, 0, 1, "--poll-seconds=3600") as started:
        started.wait_ready()
    requests = proxy.take_requests()
    downloads = Counter(r.target for r in requests if "manifest" in r.target and r.downloaded)
    assert (len(downloads), set(downloads.values())) == (101, {1})
    assert sum(request.is_listing for request in requests) <= 10
    assert len(requests) <= 2 * 101 + 20


def test_a_poll_downloads_a_manifest_only_if_it_has_changed(url, proxy):
    write_zeros(url)
    directory = ModelDirectory(url)
    first = directory.wanted()
    proxy.take_requests()
    assert directory.wanted() == first
    assert [each.status for each in proxy.take_requests()] == [200, 200, 304]
    directory.files.remove_version(1)
    assert write_zeros(url).uid == directory.wanted().uid != first.uid
