"""`shardbag status`."""

import json
from typing import Annotated

import typer

from shardbag.base.errors import Unavailable
from shardbag.cli.options.client import ClientOptions, RouterAddress
from shardbag.cli.render.status import describe_status, lost_slots
from shardbag.client.sync_client import Client


def status_command(
    connection: ClientOptions,
    address: RouterAddress,
    as_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False,
) -> None:
    """Show a router's models and shards. Exits with 1 unless every shard has a replica."""
    with Client(address, timeout=10.0, **connection.client_options()) as client:
        status = client.status()
        pieces = client.model().pieces if lost_slots(status) and not as_json else ()
    typer.echo(
        json.dumps(status, indent=2) if as_json else "\n".join(describe_status(status, pieces))
    )
    if status["problem"]:
        raise Unavailable(status["problem"])
