"""Short-lived certificates and their CA are renewed under a fleet with mutual TLS."""

import asyncio
import ssl
import tempfile
from argparse import Namespace
from collections import deque
from datetime import UTC, datetime, timedelta
from pathlib import Path
from time import monotonic

import trustme

from benchmarks.harness import Row
from benchmarks.processes import HOST
from benchmarks.soak.fleet import Fleet, wait_until
from benchmarks.soak.steady import SteadyLookups
from benchmarks.soak.traffic import Reference
from shardbag import AsyncClient, Tls

_EXPIRY = "shardbag_certificate_expiry_timestamp_seconds"
_LIFE_SECONDS, _FIRST_LIFE_SECONDS = 30, 600
# Longer than a server's pause between two looks at its files.
_MISMATCH_SECONDS = 1.5


class _Issuer:
    """Gives each certificate a new CA. The CA file holds that one, the last and the next."""

    def __init__(self, folder: Path) -> None:
        self._paths = folder / "ca.crt", folder / "tls.crt", folder / "tls.key"
        self.flags = [
            f"--tls-{n}={p}" for n, p in zip(("ca", "cert", "key"), self._paths, strict=True)
        ]
        self._authorities = deque([trustme.CA()], maxlen=3)
        self.expires_at = 0.0

    async def renew(self, life_seconds: float, mismatch_seconds: float = 0) -> None:
        end = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=life_seconds)
        leaf = self._authorities[-1].issue_cert(HOST, not_after=end)
        self._authorities.append(trustme.CA())
        ca, cert, key = self._paths
        ca.write_bytes(b"".join(each.cert_pem.bytes() for each in self._authorities))
        leaf.cert_chain_pems[0].write_to_path(cert)
        await asyncio.sleep(mismatch_seconds)
        leaf.private_key_pem.write_to_path(key)
        self.expires_at = end.timestamp()

    def tls(self) -> Tls:
        return Tls(*self._paths)

    def https(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self._paths[0])
        context.load_cert_chain(*self._paths[1:])
        return context


async def renewed_certificates(
    _plain: Fleet, reference: Reference, options: Namespace, broken: list[str]
) -> dict[str, list[Row]]:
    with tempfile.TemporaryDirectory() as folder:
        issuer = _Issuer(Path(folder))
        await issuer.renew(_FIRST_LIFE_SECONDS)
        with Fleet(reference.path, [*issuer.flags, "--mutual-tls"], issuer.https) as fleet:
            await fleet.wait_whole()
            clients = _clients(fleet, issuer)
            async with SteadyLookups(reference, clients, broken, "under renewals") as lookups:
                waits, stop_at = [], monotonic() + options.network_seconds
                while len(waits) < 3 or monotonic() < stop_at:
                    waits.append(await _renew(fleet, issuer, lookups, len(waits)))
    row = {
        "renewals": len(waits),
        "answered": lookups.answered,
        "failed": lookups.errors.total(),
        "longest wait to be served, ms": 1000 * max(waits),
    }
    return {"Requests while certificates are renewed": [row]}


def _clients(fleet: Fleet, issuer: _Issuer) -> list[AsyncClient]:
    return [
        AsyncClient(fleet.addresses, tls=issuer.tls()),
        AsyncClient(fleet.addresses, tls=issuer.tls(), transport="grpcio"),
        AsyncClient(fleet.addresses, tls=issuer.tls(), direct=True),
    ]


async def _renew(fleet: Fleet, issuer: _Issuer, lookups: SteadyLookups, number: int) -> float:
    """Returns how long it took until every process served the new certificate."""
    await issuer.renew(_LIFE_SECONDS, _MISMATCH_SECONDS * (number % 2))
    started, members = monotonic(), fleet.routers + fleet.shards
    await wait_until(
        lambda: all(each.server.metric(_EXPIRY) == issuer.expires_at for each in members),
        "every process serves the new certificate",
    )
    waited = monotonic() - started
    # Only a new connection meets the new files: those of new clients, and of old ones after this.
    for client in _clients(fleet, issuer):
        async with client:
            await lookups.look_up(client)
    router = fleet.routers[number % 2]
    router.process.terminate()
    await router.exit_status()
    router.start()
    await fleet.wait_whole()
    return waited
