"""`shardbag status`."""

import json
from typing import Annotated, Any

import typer

from shardbag import native
from shardbag.base.errors import Unavailable
from shardbag.base.sizes import format_bytes
from shardbag.cli.options.client import ClientOptions, RouterAddress
from shardbag.cli.render.text import in_columns, printable
from shardbag.client.sync_client import Client

_HEADINGS = ["shard", "address", "state", "versions", "rows held", "device", "kernel"]


def status_command(
    connection: ClientOptions,
    address: RouterAddress,
    as_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False,
) -> None:
    """Show a router's models and shards. Exits with 1 unless every shard has a replica."""
    with Client(address, timeout=10.0, **connection.client_options()) as client:
        status = client.status()
    typer.echo(json.dumps(status, indent=2) if as_json else "\n".join(_describe(status)))
    if status["problem"]:
        raise Unavailable(status["problem"])


def _describe(status: dict[str, Any]) -> list[str]:
    lines = []
    if status["is_root"]:
        rows = [_model_row(model, status["default_model"]) for model in status["models"]]
        lines += [*in_columns([["model", "version", "problem"], *rows]), ""]
    if status["version"]:
        lines.append(
            f"Model {status['model_name']!r}, version {status['version']}, "
            f"on {status['num_shards']} shard(s), plan {status['plan_id']}; "
            f"row kernels: {status['native'] or 'numpy'} on the router, "
            f"{native.IMPLEMENTATION} here"
        )
    lines += in_columns([_HEADINGS, *map(_row, status["replicas"])])
    lines += [f"{r['address']}: {r['problem']}" for r in status["replicas"] if r["problem"]]
    return list(map(printable, lines))


def _model_row(model: dict[str, Any], default: str) -> list[str]:
    name = printable(model["name"]) + (" (default)" if model["name"] == default else "")
    return [name, str(model["version"] or "-"), model["problem"]]


def _version(held: dict[str, Any]) -> str:
    state = "withdrawn" if held["is_withdrawn"] else held["state"]
    return str(held["version"]) + ("" if state == "ready" else f" ({state})")


def _row(replica: dict[str, Any]) -> list[str]:
    if (shard := replica["status"]) is None:
        return ["?", replica["address"], replica["state"], "", "", "", ""]
    return [
        f"{shard['slot']}/{shard['num_shards']}",
        replica["address"],
        replica["state"],
        ", ".join(map(_version, shard["versions"])),
        format_bytes(sum(held["table_bytes"] for held in shard["versions"]))
        if shard["model_id"]
        else "",
        shard["device"],
        shard["kernel"],
    ]
