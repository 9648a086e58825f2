"""`shardbag serve` of a model in a real S3 server. Needs SeaweedFS's `weed` on PATH."""

from shardbag import Client
from tests.deploy.support.s3 import seaweedfs
from tests.support.cluster import run, serve
from tests.support.documented import DOCUMENTED


def test_serve_takes_a_url(tmp_path, monkeypatch):
    cache, features = tmp_path / "cache", {"user": [[7]], "history": [[3, 4]]}
    with seaweedfs(tmp_path, monkeypatch):
        url = DOCUMENTED.write("s3://models/shop/ctr")
        with (
            serve(url, "--shards=2", env={"SHARDBAG_CACHE_DIR": str(cache)}) as server,
            Client(server.address, timeout=30, model="ctr") as client,
        ):
            assert client.lookup(features).values.tolist() == [[8, 8, 4.5, 4.5]]
            assert list(cache.iterdir())
        refused = run("serve", url + "-typo", "--port=0", "--http-port=0")
        assert refused.stderr == f"error: the model directory {url}-typo does not exist\n"
