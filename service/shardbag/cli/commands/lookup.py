"""`shardbag lookup`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from shardbag.base.errors import Error
from shardbag.cli.options.client import ClientOptions, RouterAddress
from shardbag.client.sync_client import Client
from shardbag.request.json_lookup import check_answer, read_fields, write_answer


def lookup_command(
    connection: ClientOptions,
    address: RouterAddress,
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="A JSON request, as for HTTP; - is standard input."),
    ],
    direct: Annotated[bool, typer.Option("--direct", help="Call the shards themselves.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the answer.")] = 10.0,
    request_id: Annotated[
        str | None, typer.Option(help="The name of this lookup in the servers' logs.")
    ] = None,
    timings: Annotated[
        bool, typer.Option("--timings", help="Add to the answer where its time went.")
    ] = False,
) -> None:
    """Send one lookup, and print the answer as JSON."""
    try:
        text = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror}") from None
    fields = read_fields(text)
    if timings:
        fields["timings"] = True
    if connection.model and fields.get("model", connection.model) != connection.model:
        raise Error(f"--model is {connection.model!r}, but {file} names {fields['model']!r:.80}")
    with Client(address, timeout, direct=direct, **connection.client_options()) as client:
        pooled = client.lookup(**fields, request_id=request_id)
    check_answer(pooled)
    sys.stdout.writelines(write_answer(pooled, fields.get("allow_partial", False)))
