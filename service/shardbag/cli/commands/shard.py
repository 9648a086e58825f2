"""`shardbag shard`."""

from dataclasses import replace
from typing import Annotated

import typer

from shardbag.base.errors import Error
from shardbag.cli.options.client import option
from shardbag.cli.options.groups import as_arguments
from shardbag.cli.options.server import HttpPort, Port, ServerOptions
from shardbag.cli.options.shard import ShardOptions
from shardbag.cli.running import run_server
from shardbag.process.children import Parent
from shardbag.transport.addresses import Address
from shardbag_shards.kernels.open import check_installed
from shardbag_shards.server.cores import usable_cores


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
    processes: Annotated[
        int,
        option(
            "processes",
            "Run this many shards on one GPU, from --index and --port on. With more than one, "
            "--http-port has the probes of all, and their own HTTP ports follow it.",
            min=1,
            max=64,
        ),
    ] = 1,
    gpu: Annotated[
        int | None,
        option(
            "gpu", "Which visible GPU to use; by default --index / --processes, wrapped.", min=0
        ),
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
    options.check_source(model_dir)
    if not 0 <= index < shards:
        raise Error(f"--index is {index}, but {shards} shards are numbered 0 to {shards - 1}")
    if index + processes > shards:
        raise Error(
            f"--processes {processes} would run shards {index} to {index + processes - 1}, "
            f"but {shards} shards are numbered 0 to {shards - 1}"
        )
    check_installed(options.device, options.kernel)
    advertised = Address.parse(advertise) if advertise else None
    chosen_gpu = index // processes if gpu is None else gpu

    async def run_one() -> None:
        from shardbag_shards.server.shard import Shard

        shard = Shard(
            options.models(model_dir, index, shards, chosen_gpu),
            index,
            shards,
            options.threads,
            server.settings(port, http_port),
            str(advertised or ""),
        )
        if parent := Parent.find():
            shard.server.spawn(parent.report_to_parent(shard.server))
        await shard.run()

    async def run_several() -> None:
        from shardbag.process.supervisor import Supervisor

        ports = _ports("--port", port, processes)
        http_ports = _ports("--http-port", http_port, processes + 1)
        if shared_ports := set(ports) & set(http_ports) - {0}:
            raise Error(
                f"with --processes {processes}, the ports that follow --port and --http-port "
                f"meet at {min(shared_ports)}; choose them further apart"
            )
        # Two at least, as for a lone shard: one's copies overlap with the other's kernel.
        each = replace(options, threads=options.threads or max(2, usable_cores() // processes))
        shared = ["shard", f"--shards={shards}", f"--gpu={chosen_gpu}", *as_arguments(server, each)]
        commands = {}
        for nth, slot in enumerate(range(index, index + processes)):
            own = [f"--index={slot}", f"--port={ports[nth]}", f"--http-port={http_ports[nth + 1]}"]
            if advertised:
                outer_port = _ports("--advertise", advertised.port, processes)[nth]
                own.append(f"--advertise={Address(advertised.host, outer_port)}")
            commands[f"shard {slot}"] = [*shared, *own, *(["--", model_dir] if model_dir else [])]
        await Supervisor(commands, server.settings(port, http_port)).run()

    if processes == 1:
        run_server(f"shard {index}", server, run_one)
    else:
        run_server(f"shards {index}-{index + processes - 1}", server, run_several)


def _ports(flag: str, first: int, count: int) -> list[int]:
    """Consecutive ports, or after 0 any that are free."""
    if first + count > 2**16:
        raise Error(f"{flag} needs {count} ports from {first} on, but they end at 65535")
    return [first and first + nth for nth in range(count)]
