"""TLS files that are replaced under a running server and its callers."""

import asyncio
import ssl
import threading
from datetime import UTC, datetime, timedelta

import pytest
import trustme
import uvloop

from shardbag.process.certificates import Certificates
from shardbag.transport import tls_files
from shardbag.transport.connection import ConnectionLost
from shardbag.transport.security import Security, Tls
from tests.transport.calls import Call, connected, serving
from tests.transport.test_credentials import issue


async def echoes(transport, server, security):
    async with connected(transport, server.port, security) as connection:
        return (await Call(connection, b"x").reply).data == b"x"


def reissue(tls, authority=None, key_type=trustme.KeyType.ECDSA, **dates):
    leaf = (authority or trustme.CA()).issue_cert("name", key_type=key_type, **dates)
    tls.cert.write_bytes(b"".join(pem.bytes() for pem in leaf.cert_chain_pems))
    leaf.private_key_pem.write_to_path(tls.key)


def test_both_ends_move_to_another_ca_and_open_connections_stay(transport, tmp_path):
    servers = Security(issue(tmp_path / "server", old := trustme.CA()), mutual_tls=True)
    callers, stale = (Security(issue(tmp_path / name, old)) for name in ("caller", "stale"))

    async def main():
        async with (
            serving(security=servers) as server,
            connected(transport, server.port, callers) as first,
        ):
            issue(tmp_path / "server", new := trustme.CA()), issue(tmp_path / "caller", new)
            await server.certificates.renew()
            assert await echoes(transport, server, callers)
            assert (await Call(first, b"x").reply).data == b"x"
            new.cert_pem.write_to_path(stale.tls.ca)
            with pytest.raises(ConnectionLost, match="refuses the client certificate"):
                await echoes(transport, server, stale)

    uvloop.run(main())


FAULTS = {
    "another key": lambda tls: trustme.CA().private_key_pem.write_to_path(tls.key),
    "half a certificate": lambda tls: tls.cert.write_bytes(tls.cert.read_bytes()[:300]),
    "no key": lambda tls: tls.key.unlink(),
    "an empty CA file": lambda tls: tls.ca.write_bytes(b""),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_both_ends_keep_the_last_good_files(transport, fault, tmp_path, caplog):
    security = Security(issue(tmp_path), mutual_tls=True)

    async def main():
        async with serving(security=security) as server:
            assert await echoes(transport, server, security)
            FAULTS[fault](security.tls)
            for _ in range(2):
                await server.certificates.renew()
            assert await echoes(transport, server, security)

    uvloop.run(main())
    assert caplog.text.count("still serving the last good TLS files") == 1
    assert "connecting with the last good TLS files" in caplog.text


@pytest.mark.parametrize("days", [(-9, -1), (1, 9)], ids=["expired", "not yet valid"])
def test_a_certificate_outside_its_dates_does_not_replace_a_valid_one(days, tmp_path, caplog):
    certificates = Certificates(tls := issue(tmp_path), mutual_tls=False)
    before = certificates.context, certificates.expires_at
    start, end = (datetime.now(UTC) + timedelta(days=each) for each in days)
    reissue(tls, not_before=start, not_after=end)
    asyncio.run(certificates.renew())
    assert (certificates.context, certificates.expires_at) == before
    assert "is valid only from" in caplog.text


@pytest.mark.parametrize("year", [1999, 2049, 2050, 9999])  # Dates change their form in 2050.
def test_the_expiry_is_that_of_the_first_certificate_of_a_chain(year, tmp_path):
    tls, end = issue(tmp_path), datetime(year, 3, 4, 5, 6, 7, tzinfo=UTC)
    kind = trustme.KeyType.RSA if year == 2049 else trustme.KeyType.ECDSA
    reissue(tls, trustme.CA().create_child_ca(), kind, not_before=end - timedelta(9), not_after=end)
    assert Certificates(tls, mutual_tls=False).expires_at == end.timestamp()


def test_the_systems_cas_are_loaded_once_and_off_the_loop(transport, tmp_path, monkeypatch):
    servers, threads, load = issue(tmp_path), [], ssl.SSLContext.load_default_certs

    def counted(context):
        threads.append(threading.current_thread())
        load(context)

    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", counted)
    monkeypatch.setenv("SSL_CERT_FILE", str(servers.ca))
    callers = Security(Tls(server_name="name"))

    async def main():
        async with serving(security=Security(servers)) as server:
            assert all(await asyncio.gather(*[echoes(transport, server, callers) for _ in "abc"]))
            assert len(threads) == 1
            trustme.CA().cert_pem.write_to_path(servers.ca, append=True)
            assert await echoes(transport, server, callers)

    uvloop.run(main())
    assert len(threads) == 2 and threading.current_thread() not in threads


def test_files_that_change_while_they_are_checked_are_read_again(tmp_path):
    tls, builds = issue(tmp_path), []

    def build():
        if not builds:
            reissue(tls)
        builds.append(tls._context())
        return builds[-1]

    loaded = tls_files.load(tls, tls.ca, build, None)
    assert loaded.pems.cert == tls.cert.read_bytes() and loaded.context is builds[1]
