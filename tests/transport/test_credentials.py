"""TLS, mutual TLS and tokens, on both transports."""

from dataclasses import replace

import pytest
import trustme
import uvloop

from shardbag.base.errors import Unauthenticated
from shardbag.transport.connection import ConnectionLost
from shardbag.transport.security import Security, Tls
from tests.transport.calls import PLAIN, Call, connected, serving


def issue(directory, authority=None):
    """A certificate for "name" and no address, with the CA that issued it."""
    authority = authority or trustme.CA()
    leaf = authority.issue_cert("name")
    directory.mkdir(exist_ok=True)
    paths = directory / "ca.pem", directory / "cert.pem", directory / "key.pem"
    pems = authority.cert_pem, leaf.cert_chain_pems[0], leaf.private_key_pem
    for path, pem in zip(paths, pems, strict=True):
        pem.write_to_path(path)
    return Tls(*paths, server_name="name")


@pytest.fixture
def tls(tmp_path):
    return issue(tmp_path)


def call(transport, servers, callers):
    async def main():
        async with (
            serving(security=servers) as server,
            connected(transport, server.port, callers) as connection,
        ):
            assert (await Call(connection, b"x").reply).data == b"x"

    uvloop.run(main())


@pytest.mark.parametrize("name", ["name", "name."])
def test_the_server_is_verified_by_its_name(transport, tls, name):
    call(transport, Security(tls), Security(Tls(tls.ca, server_name=name)))


@pytest.mark.parametrize("name", ["other", None])
def test_a_server_with_another_name_is_refused(transport, tls, name):
    with pytest.raises(ConnectionLost, match=r"(?i)verif|not in peer certificate"):
        call(transport, Security(tls), Security(Tls(tls.ca, server_name=name)))


def test_a_server_of_another_ca_is_refused(transport, tls, tmp_path):
    with pytest.raises(ConnectionLost, match="CERTIFICATE_VERIFY_FAILED"):
        call(transport, Security(tls), Security(issue(tmp_path / "stranger")))


def test_the_ca_need_not_be_a_root(transport, tmp_path):
    security = Security(issue(tmp_path, trustme.CA().create_child_ca()))
    call(transport, security, security)


def test_without_a_ca_the_systems_are_trusted(transport, tls, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.ca))
    call(transport, Security(tls), Security(Tls(server_name="name")))


def test_both_ends_must_agree_on_tls(transport, tls):
    for servers, callers in ((Security(tls), PLAIN), (PLAIN, Security(tls))):
        with pytest.raises(ConnectionLost, match="agree on TLS"):
            call(transport, servers, callers)


def test_mutual_tls_needs_a_certificate_from_the_servers_ca(transport, tls, tmp_path):
    servers = Security(tls, mutual_tls=True)
    call(transport, servers, Security(tls))
    for identity, cause in (
        (replace(tls, cert=None, key=None), "needs a client certificate; give one with"),
        (issue(tmp_path / "stranger"), "refuses the client certificate .*stranger/cert.pem"),
    ):
        with pytest.raises(Unauthenticated, match=cause) as caught:
            call(transport, servers, Security(replace(identity, ca=tls.ca)))
        assert isinstance(caught.value, ConnectionLost)  # Released programs catch Unavailable.


def test_a_file_that_has_gone_is_named(transport, tls, tmp_path):
    callers = issue(tmp_path / "gone")
    callers.ca.unlink()
    with pytest.raises(ConnectionLost, match=r"gone/ca\.pem.*No such file"):
        call(transport, Security(tls), Security(callers))


def test_only_the_right_token_is_served(transport):
    servers = Security(token="right")
    call(transport, servers, servers)
    for token, cause in (("wrong", "is wrong"), (None, "needs a bearer")):
        with pytest.raises(Unauthenticated, match=cause):
            call(transport, servers, Security(token=token))
