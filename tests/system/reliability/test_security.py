"""TLS, mutual TLS and tokens, on both gRPC hops and on HTTP."""

import json
import shutil
import ssl
from http.client import HTTPConnection, HTTPException
from types import SimpleNamespace

import grpc
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from shardbag import Client, Error, Unavailable
from shardbag.base.errors import Unauthenticated
from shardbag.transport.security import Security, Tls
from shardbag.v1.embeddings_pb2 import LookupResponse
from tests.support.cluster import router, shard, wait_until
from tests.support.faults import lookup_call

TOKEN, WRONG_TOKEN = "right-4f9a1c77", "wrong-b81e03d2"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
FEATURES = {"left": [[1, 2], [3]]}


def issue(directory, *names):
    """A new CA, and a certificate from it."""
    authority = trustme.CA()
    leaf = authority.issue_cert(*names)
    tls = directory / "ca.pem", directory / "cert.pem", directory / "key.pem"
    pems = authority.cert_pem, leaf.cert_chain_pems[0], leaf.private_key_pem
    for path, pem in zip(tls, pems, strict=True):
        pem.write_to_path(path)
    return Tls(*tls)


def flags(tls):
    return [f"--tls-ca={tls.ca}", f"--tls-cert={tls.cert}", f"--tls-key={tls.key}"]


def https(ca, identity=None):
    context = ssl.create_default_context(cafile=ca)
    if identity is not None:
        context.load_cert_chain(identity.cert, identity.key)
    return context


@pytest.fixture(scope="module")
def secure(model_dir, tmp_path_factory):
    """A router and a shard that ask for everything. Their logs must hold no secret at the end."""
    directory = tmp_path_factory.mktemp("secrets")
    tls = issue(directory, "127.0.0.1")
    (directory / "token").write_text(TOKEN + "\n")
    token = f"--token-file={directory / 'token'}"
    arguments = [*flags(tls), token, "--mutual-tls", "--log-level=debug"]
    anonymous = https(tls.ca)
    with (
        shard(model_dir, 0, 1, *arguments, ssl=anonymous) as back,
        router([back], *arguments, ssl=anonymous) as front,
    ):
        stranger = issue(tmp_path_factory.mktemp("stranger"), "127.0.0.1")
        yield SimpleNamespace(
            shard=back, router=front.wait_ready(), tls=tls, token=token, stranger=stranger
        )
        for log in (front.log(), back.log()):
            assert "listening" in log
            for secret in (TOKEN, WRONG_TOKEN, tls.key.read_text().splitlines()[1], "Traceback"):
                assert secret not in log


@pytest.mark.parametrize("direct", [False, True])
def test_the_right_credentials_are_served(secure, reference, direct):
    with Client(secure.router.address, 30, direct=direct, tls=secure.tls, token=TOKEN) as client:
        reference.check(client.lookup(FEATURES), FEATURES)


@pytest.mark.parametrize(("token", "cause"), [(WRONG_TOKEN, "is wrong"), (None, "needs a bearer")])
def test_a_client_with_the_wrong_token_is_refused(secure, token, cause):
    with Client(secure.router.address, 30, tls=secure.tls, token=token) as client:
        with pytest.raises(Unauthenticated, match=cause) as caught:
            client.lookup(FEATURES)
        assert WRONG_TOKEN not in str(caught.value)


@pytest.mark.parametrize("fault", ["plaintext", "no certificate", "foreign", "distrust", "name"])
def test_a_client_whose_tls_is_wrong_gets_no_connection(secure, fault):
    ours, theirs = secure.tls, secure.stranger
    tls = {
        "plaintext": None,
        "no certificate": Tls(ours.ca),
        "foreign": Tls(ours.ca, theirs.cert, theirs.key),
        "distrust": Tls(theirs.ca, ours.cert, ours.key),
        "name": Tls(ours.ca, ours.cert, ours.key, server_name="other.test"),
    }[fault]
    refused = pytest.raises(Unavailable, match=f"cannot reach {secure.router.address}")
    with Client(secure.router.address, 30, tls=tls, token=TOKEN) as client, refused:
        client.lookup(FEATURES)


@pytest.mark.parametrize("fault", ["token", "plaintext", "foreign"])
def test_a_shard_refuses_a_router_without_the_right_credentials(secure, fault, tmp_path, keep):
    (tmp_path / "token").write_text(WRONG_TOKEN)
    ours, theirs = secure.tls, secure.stranger
    arguments, context = {
        "token": ([*flags(ours), f"--token-file={tmp_path / 'token'}"], https(ours.ca)),
        "plaintext": ([secure.token], None),
        "foreign": (
            [*flags(Tls(ours.ca, theirs.cert, theirs.key)), secure.token],
            https(theirs.ca),
        ),
    }[fault]
    front = keep(router([secure.shard], *arguments, ssl=context)).wait_ready("/healthz")
    cause = "the bearer token is wrong" if fault == "token" else "cannot reach"
    wait_until(lambda: cause in front.request("/readyz")[1], "the router says why it is unready")
    assert TOKEN not in front.log() and WRONG_TOKEN not in front.log()


def test_a_stock_stub_needs_the_token_except_for_health(secure):
    pems = secure.tls.ca, secure.tls.key, secure.tls.cert
    credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in pems))
    with grpc.secure_channel(secure.router.address, credentials) as channel:
        lookup = channel.unary_unary("/shardbag.v1.Embeddings/Lookup")
        request = lookup_call(FEATURES)["request"]
        reply = lookup(request, metadata=Security(token=TOKEN).metadata(), timeout=30)
        assert LookupResponse.FromString(reply).keys == ["left"]
        for token in (WRONG_TOKEN, None):
            with pytest.raises(grpc.RpcError) as caught:
                lookup(request, metadata=Security(token=token).metadata(), timeout=30)
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        health = HealthStub(channel).Check(HealthCheckRequest(), timeout=30)
        assert health.status == HealthCheckResponse.SERVING


@pytest.mark.parametrize("which", ["router", "shard"])
def test_http_needs_certificate_and_token_except_for_probes(secure, which):
    server, known = getattr(secure, which), https(secure.tls.ca, secure.tls)
    assert server.request("/healthz")[0] == server.request("/readyz")[0] == 200
    assert server.request("/metrics", headers=BEARER, ssl=known)[0] == 200
    for headers, context, cause in (
        (BEARER, None, "this server needs a client certificate"),
        ({}, known, "this server needs a bearer token"),
        ({"Authorization": f"Bearer {WRONG_TOKEN}"}, known, "the bearer token is wrong"),
    ):
        status, text = server.request("/metrics", headers=headers, ssl=context)
        assert (status, json.loads(text)) == (401, {"error": cause})
    with pytest.raises((OSError, HTTPException)):
        server.request("/metrics", headers=BEARER, ssl=https(secure.tls.ca, secure.stranger))
    plain = HTTPConnection("127.0.0.1", server.http_port, timeout=30)
    with pytest.raises((ConnectionError, HTTPException)):
        plain.request("GET", "/healthz")
        plain.getresponse()
    plain.close()


def test_an_http_lookup_needs_them_too(secure, reference):
    body, known = {"features": FEATURES}, https(secure.tls.ca, secure.tls)
    assert secure.router.request("/v1/lookup", body, ssl=known)[0] == 401
    values = json.loads(secure.router.request("/v1/lookup", body, BEARER, known)[1])["values"]
    assert values[1] == pytest.approx(reference.values(FEATURES)[1])


def test_a_client_connects_once_a_missing_certificate_file_is_back(secure, reference, tmp_path):
    ca = shutil.copy(secure.tls.ca, tmp_path / "ca.pem")
    tls = Tls(ca, secure.tls.cert, secure.tls.key)
    with Client(secure.router.address, 10, tls=tls, token=TOKEN) as client:
        ca.unlink()
        with pytest.raises(Unavailable, match=f"cannot use the TLS CA file {ca}"):
            client.lookup(FEATURES)
        shutil.copy(secure.tls.ca, ca)
        reference.check(client.lookup(FEATURES), FEATURES)


@pytest.mark.parametrize("direct", [False, True])
def test_plain_tls_with_a_server_name(model_dir, reference, tmp_path, keep, direct):
    tls = issue(tmp_path, "shardbag.test")
    context = https(tls.ca)
    context.check_hostname = False
    back = keep(shard(model_dir, 0, 1, *flags(tls), ssl=context))
    front = keep(router([back], *flags(tls), "--tls-server-name=shardbag.test", ssl=context))
    trust = Tls(tls.ca, server_name="shardbag.test")
    client = keep(Client(front.wait_ready().address, 30, direct=direct, tls=trust))
    reference.check(client.lookup(FEATURES), FEATURES)


def test_unusable_credentials_are_refused_by_name(secure, tmp_path):
    with pytest.raises(Error, match=r"cannot use the TLS CA file .*absent\.pem"):
        Tls(tmp_path / "absent.pem")
    with pytest.raises(Error, match=r"cannot use the TLS certificate .*cert\.pem with the key"):
        Tls(None, secure.tls.cert, secure.stranger.key)
    with pytest.raises(Error, match="a token must be one word"):
        Security(token="")
    assert TOKEN not in repr(Security(token=TOKEN))


def test_without_a_ca_the_systems_are_trusted_and_no_other(secure, reference, monkeypatch):
    tls = Tls(None, secure.tls.cert, secure.tls.key)
    refused = pytest.raises(Unavailable, match="certificate verify failed")
    with Client(secure.router.address, 30, tls=tls, token=TOKEN) as client, refused:
        client.lookup(FEATURES)
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.tls.ca))
    with Client(secure.router.address, 30, tls=tls, token=TOKEN) as client:
        reference.check(client.lookup(FEATURES), FEATURES)
