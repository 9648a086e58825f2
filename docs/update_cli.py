"""Writes cli.md from the commands themselves: python docs/update_cli.py"""

from collections import defaultdict
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer

from shardbag.base.sizes import format_bytes
from shardbag.cli.app import app

PAGE = Path(__file__).with_name("cli.md")

_INTRODUCTION = """\
# Commands

<!-- Generated: change the commands, then run python docs/update_cli.py -->

An option marked † is also set by an environment variable: `--http-port` by `SHARDBAG_HTTP_PORT`,
and so on. A flag wins over its variable. Values like `tcp://…`, which Kubernetes injects for a
Service named shardbag, are ignored. A command exits with 1 when it fails, and with 2 when it is
called wrongly."""
_HEADINGS = "| Option | Meaning | Default |\n|---|---|---|"


def render() -> str:
    commands: dict[str, Any] = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    # The options that help shows under a heading are listed once, with the commands that take them.
    panels: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    sections = [_INTRODUCTION]
    for name, command in commands.items():
        shown = [each for each in command.params if not each.hidden]
        arguments = [_value(each) for each in shown if each.param_type_name == "argument"]
        own, links = [], {}
        for parameter in shown:
            if panel := parameter.rich_help_panel:
                panels[panel][_row(parameter)].append(f"`{name}`")
                links[panel] = f"[{panel}](#{panel.lower().replace(' ', '-')})"
            else:
                own.append(_row(parameter))
        usage = " ".join(["shardbag", name, *arguments])
        sections += [f"## {name}", f"`{usage}`", command.help]
        sections += ["\n".join([_HEADINGS, *own])] if own else []
        sections += [f"More options: {', '.join(links.values())}."] if links else []
    for panel, rows in panels.items():
        lines = [f"{row} {', '.join(names)} |" for row, names in rows.items()]
        table = ["| Option | Meaning | Default | Commands |", "|---|---|---|---|", *lines]
        sections += [f"## {panel}", "\n".join(table)]
    return "\n\n".join(sections) + "\n"


def _value(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = parameter.metavar or parameter.name.upper()
        return name if parameter.required else f"[{name}]"
    if parameter.is_flag:
        return ""
    kind = parameter.type_descriptor.annotation
    choices = "|".join(map(str, get_args(kind))) if get_origin(kind) is Literal else ""
    return parameter.metavar or choices or {int: "N", float: "X", Path: "PATH"}.get(kind, "TEXT")


def _row(parameter: Any) -> str:
    flags = "/".join([*parameter.opts, *parameter.secondary_opts])
    words = [flags] if parameter.param_type_name == "option" else []
    name = f"`{' '.join([*words, _value(parameter)]).strip()}`"
    if parameter.envvar:
        is_usual = parameter.envvar == "SHARDBAG_" + parameter.name.upper()
        name += " †" if is_usual else f" (`{parameter.envvar}`)"
    cells = [name, parameter.help or "", _default(parameter)]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _default(parameter: Any) -> str:
    default = parameter.default
    if parameter.required:
        return "required"
    if default is None or default is False:
        return ""
    return format_bytes(default) if parameter.metavar == "SIZE" else str(default)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
