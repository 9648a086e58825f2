"""`shardbag shard`."""

from typing import Annotated

import typer

from shardbag.base.errors import Error
from shardbag.cli.options.client import option
from shardbag.cli.options.server import HttpPort, Port, ServerOptions
from shardbag.cli.options.shard import ShardOptions
from shardbag.cli.running import run_server
from shardbag.process.children import Parent
from shardbag.transport.addresses import Address


def shard_command(
    server: ServerOptions,
    options: ShardOptions,
    index: Annotated[int, option("index", "Which shard this is, from 0.")],
    shards: Annotated[int, option("shards", "How many shards there are.", min=1)],
    model_dir: Annotated[
        str | None,
        typer.Argument(
            envvar="SHARDBAG_MODEL_DIR", help="The model directory, unless --root is given."
        ),
    ] = None,
    port: Port = 50051,
    http_port: HttpPort = 8080,
    gpu: Annotated[
        int | None, option("gpu", "Which visible GPU to use; by default --index, wrapped.", min=0)
    ] = None,
    advertise: Annotated[
        str | None,
        option(
            "advertise",
            "Where direct clients reach this shard, if not where routers do.",
            metavar="HOST:PORT",
        ),
    ] = None,
) -> None:
    """Run one shard. Processes with the same --index are replicas of each other."""

    async def main() -> None:
        from shardbag_shards.kernels.open import check_installed
        from shardbag_shards.server.shard import Shard

        options.check_source(model_dir)
        if not 0 <= index < shards:
            raise Error(f"--index is {index}, but {shards} shards are numbered 0 to {shards - 1}")
        check_installed(options.device, options.kernel)
        shard = Shard(
            options.models(model_dir, index, shards, index if gpu is None else gpu),
            index,
            shards,
            options.threads,
            server.settings(port, http_port),
            str(Address.parse(advertise)) if advertise else "",
        )
        if parent := Parent.find():
            shard.server.spawn(parent.report_to_parent(shard.server))
        await shard.run()

    run_server(f"shard {index}", server, main)
