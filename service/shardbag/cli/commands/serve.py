"""`shardbag serve`: a router in this process, and its shards as children."""

import asyncio
import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardbag.base.errors import Error
from shardbag.cli.commands.import_ import run_import
from shardbag.cli.commands.router import make_router
from shardbag.cli.options.checkpoint import ConfigOption, DtypeOption, PoolingOption, TrustOption
from shardbag.cli.options.client import TransportOption, option
from shardbag.cli.options.groups import as_arguments
from shardbag.cli.options.server import HttpPort, LimitOptions, LocalBytes, Port, ServerOptions
from shardbag.cli.options.shard import ShardOptions
from shardbag.cli.running import run_server
from shardbag.process.children import Parent, keep_running
from shardbag.process.ports import listen
from shardbag.process.scratch import scratch_directory
from shardbag.request.request import Options
from shardbag.transport.addresses import Address
from shardbag.transport.peers import targets_of
from shardbag_shards.kernels.open import check_installed

if TYPE_CHECKING:
    from shardbag.router.router import Router

log = logging.getLogger(__name__)

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1", "": "127.0.0.1"}
_NAG_SECONDS = 30


def serve_command(
    server: ServerOptions,
    options: ShardOptions,
    limits: LimitOptions,
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL_DIR|CHECKPOINT",
            envvar="SHARDBAG_MODEL_DIR",
            help="A model directory, its bucket URL, or a checkpoint to import for this run.",
        ),
    ] = None,
    shards: Annotated[
        int | None,
        option("shards", "How many shards; by default 1, or the plan's.", min=1, max=256),
    ] = None,
    port: Port = 50051,
    http_port: HttpPort = 8080,
    transport: TransportOption = "builtin",
    local_bytes: LocalBytes = None,
    config: ConfigOption = None,
    pooling: PoolingOption = None,
    dtype: DtypeOption = None,
    requests: Annotated[
        Path | None,
        option("requests", "For a checkpoint: real requests, to plan for their traffic."),
    ] = None,
    trust_pickle: TrustOption = False,
) -> None:
    """Serve a model or a --root from this machine: a router, and its shards on free ports."""
    from shardbag.checkpoints.formats.detect import is_checkpoint
    from shardbag.planner.plan_file import read_plan
    from shardbag.store.directory import ModelDirectory

    # Whatever can be refused is refused before a long import, and before any child starts.
    options.check_source(model)
    check_installed(options.device, options.kernel)
    settings = server.settings(port, http_port)
    listen(settings.host, port, "--port").close()
    listen(settings.host, http_port, "--http-port").close()
    with ExitStack() as cleanup:
        if model is not None and "://" not in model and is_checkpoint(Path(model)):
            scratch = cleanup.enter_context(scratch_directory())
            checkpoint, model = model, str(scratch / Path(model).resolve().stem)
            run_import(
                [checkpoint],
                model,
                config=config,
                pooling=pooling,
                dtype=dtype,
                requests=requests,
                trust_pickle=trust_pickle,
            )
        elif config or pooling or dtype or requests:
            if model is not None:
                ModelDirectory(model).wanted()  # A wrong path is the likelier mistake.
            raise Error(
                f"{model or options.root} is already imported, "
                "so --config, --pooling, --dtype and --requests do not apply"
            )
        if shards is None and options.plan and model is not None:
            directory = ModelDirectory(model)
            schema = directory.manifest(directory.wanted().version).schema
            shards = read_plan(options.plan, schema).num_shards
        shards = shards or 1
        options.models(model, 0, shards, 0)  # It plans a model or lists a root, or refuses.
        shared = as_arguments(replace(server, drain_delay_seconds=0.0), options)
        arguments = ["shard", f"--shards={shards}", "--port=0", "--http-port=0", *shared]

        async def main() -> None:
            router = make_router(settings, limits.limits(), transport, local_bytes)
            host = _LOOPBACK_OF.get(settings.host, settings.host)
            addresses: dict[int, str] = {}

            def found(index: int, port: int) -> None:
                addresses[index] = str(Address(host, port))
                router.cluster.peers.set_targets(targets_of(addresses.values(), settings.security))

            for index in range(shards):
                command = [*arguments, f"--index={index}", *(["--", model] if model else [])]
                router.server.spawn(keep_running(f"shard {index}", command, partial(found, index)))
            if parent := Parent.find():
                router.server.spawn(parent.report_to_parent(router.server))
            router.server.spawn(_announce(router, settings.security.tls is not None))
            await router.run()

        run_server("router", server, main)


async def _announce(router: "Router", has_tls: bool) -> None:
    server = router.server
    while not server.is_ready.is_set():
        try:
            async with asyncio.timeout(_NAG_SECONDS):
                await server.is_ready.wait()
        except TimeoutError:
            log.warning("%s", router.cluster.catalog.problem())
    addresses = f"gRPC on {server.address}, HTTP on http{'s' * has_tls}://{server.http_address}"
    if router.cluster.catalog.is_root:
        models = router.cluster.catalog.by_name()
        count = sum(each.current is not None for each in models.values())
        typer.echo(f"Serving {count} of {len(models)} model(s): {addresses}")
        return
    model = await router.model(Options())
    typer.echo(
        f"Serving version {model.version} of {model.name!r} from {model.plan.num_shards} shard(s): "
        + addresses
    )
