"""The HTTP port's bound on connections, renewed certificates, and gRPC's bound on a message."""

import http.client
import socket
from datetime import UTC, datetime

import grpc
import pytest
import trustme

from shardbag.process.http_connections import SPARE_CONNECTIONS
from shardbag.transport.security import Tls
from tests.support.cluster import free_port, router, shard, wait_until
from tests.support.load import Load
from tests.support.raw import unary_lookup
from tests.system.reliability.test_security import flags, https

EXPIRY = "shardbag_certificate_expiry_timestamp_seconds"


def mount(folder, year):
    """As the kubelet updates a Secret: a new CA and pair, behind a link that is swapped at once."""
    authority, end = trustme.CA(), datetime(year, 1, 1, tzinfo=UTC)
    leaf = authority.issue_cert("127.0.0.1", not_after=end)
    (files := folder / str(year)).mkdir()
    pems = {"ca": authority.cert_pem, "cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem}
    for name, pem in pems.items():
        pem.write_to_path(files / name)
    (folder / "next").symlink_to(files)
    (folder / "next").replace(folder / "data")
    return Tls(*(folder / "data" / name for name in pems)), end.timestamp()


def test_a_renewal_reaches_both_ports_of_both_servers_and_fails_no_lookup(
    model_dir, reference, tmp_path, keep
):
    tls, expiry = mount(tmp_path, 2090)
    arguments, old = [*flags(tls), "--mutual-tls"], https(tls.ca, tls)
    back = keep(shard(model_dir, 0, 1, *arguments, ssl=old))
    front = keep(router([back], *arguments, ssl=old)).wait_ready()
    assert front.metric(EXPIRY) == back.metric(EXPIRY) == expiry
    with Load(reference, front.address, tls=tls) as load:
        load.advance()
        _, expiry = mount(tmp_path, 2091)
        for server in (front, back):
            wait_until(lambda server=server: "new TLS files" in server.log(), "it has renewed")
            with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
                server.request("/healthz")
            server._ssl = https(tls.ca, tls)
            assert server.metric(EXPIRY) == expiry
        with Load(reference, front.address, tls=tls) as later:  # It trusts only the new CA.
            later.advance()
        load.advance()
    assert load.errors == later.errors == []
    assert "Traceback" not in front.log() + back.log()


@pytest.fixture(scope="module", params=["plain", "tls"])
def small(request, tmp_path_factory):
    """A router without shards, and with room for little."""
    arguments, context = ["--max-connections=3", "--max-request-bytes=1KiB"], None
    if request.param == "tls":
        tls, _ = mount(tmp_path_factory.mktemp("tls"), 2090)
        arguments, context = arguments + flags(tls), https(tls.ca)
    with router([f"127.0.0.1:{free_port()}"], *arguments, ssl=context) as front:
        yield front.wait_ready("/healthz")
        assert front.stop() == 0 and "Traceback" not in front.log()


def test_probes_and_metrics_pass_when_callers_hold_every_connection(small):
    address = "127.0.0.1", small.http_port
    assert small.request("/v1/shards")[0] == 200
    # They say nothing, so under TLS they are still in their handshake.
    held = [socket.create_connection(address, 30) for _ in range(3 + 2 * SPARE_CONNECTIONS)]
    try:
        assert small.request("/healthz")[0] == small.request("/metrics")[0] == 200
        assert "cannot reach" in small.request("/readyz")[1]
        status, text = small.request("/v1/shards")
        assert status == 503 and "--max-connections" in text
        assert all(each.recv(1) == b"" for each in held[3 : 3 + SPARE_CONNECTIONS - 1])
    finally:
        for each in held:
            each.close()
    wait_until(lambda: small.request("/v1/shards")[0] == 200, "there is room again")
    assert small.log().count("as many connections as --max-connections allows") == 1


def test_connections_that_end_in_any_way_give_their_place_back(small):
    for data in [b"", b"GET /", b"\x16\x03\x01\x00\x01x", b"nonsense\r\n\r\n"] * 5:
        with socket.create_connection(("127.0.0.1", small.http_port), 30) as link:
            link.sendall(data)

    def serves_three_at_once():
        kind = http.client.HTTPSConnection if small._ssl else http.client.HTTPConnection
        options = {"context": small._ssl} if small._ssl else {}
        links = [kind("127.0.0.1", small.http_port, timeout=30, **options) for _ in range(3)]
        try:
            for each in links:
                each.request("GET", "/v1/shards")
            return all(each.getresponse().status == 200 for each in links)
        finally:
            for each in links:
                each.close()

    wait_until(serves_three_at_once, "every place is free")


@pytest.mark.parametrize("small", ["plain"], indirect=True)
def test_only_a_request_far_past_the_limit_has_the_code_of_an_overload(small):
    most = 2 * 1024 + 2**26
    for size, code, cause in (
        (most, grpc.StatusCode.INVALID_ARGUMENT, "--max-request-bytes"),
        (most + 1, grpc.StatusCode.RESOURCE_EXHAUSTED, "message larger than max"),
    ):
        with pytest.raises(grpc.RpcError) as caught:
            unary_lookup(small.address, bytes(size))
        assert caught.value.code() == code and cause in caught.value.details()
    assert EXPIRY not in small.request("/metrics")[1]
