"""`shardbag router`."""

from typing import TYPE_CHECKING, Annotated

from shardbag.cli.options.client import TransportOption, option
from shardbag.cli.options.server import HttpPort, LimitOptions, LocalBytes, Port, ServerOptions
from shardbag.cli.running import run_server
from shardbag.process.settings import Settings
from shardbag.request.request import Limits
from shardbag.transport.peers import targets_of
from shardbag.transport.streams.interface import Transport

if TYPE_CHECKING:
    from shardbag.router.router import Router


def router_command(
    server: ServerOptions,
    limits: LimitOptions,
    shard: Annotated[
        list[str],
        option(
            "shard",
            "A shard's address, or a name that resolves to many. Repeat it, or use commas.",
            metavar="HOST:PORT",
        ),
    ],
    port: Port = 50051,
    http_port: HttpPort = 8080,
    transport: TransportOption = "builtin",
    local_bytes: LocalBytes = None,
) -> None:
    """Run a router in front of shards, which may start before or after it."""
    settings = server.settings(port, http_port)
    targets = targets_of(shard, settings.security)

    async def main() -> None:
        router = make_router(settings, limits.limits(), transport, local_bytes)
        router.cluster.peers.set_targets(targets)
        await router.run()

    run_server("router", server, main)


def make_router(
    settings: Settings, limits: Limits, transport: Transport, local_bytes: int | None
) -> "Router":
    from shardbag.router.http import add_routes
    from shardbag.router.http_reader import LookupReader
    from shardbag.router.kserve.grpc_front import add_kserve_methods
    from shardbag.router.kserve.http_front import add_kserve_routes
    from shardbag.router.router import Router

    router = Router(settings, limits, transport, local_bytes)
    reader = LookupReader(router)
    add_routes(router, reader)
    add_kserve_routes(router, reader)
    add_kserve_methods(router)
    return router
