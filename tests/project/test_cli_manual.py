"""docs/cli.md says what `--help` says."""

import runpy

import typer

from shardbag.cli.app import app
from tests.support.cluster import ROOT


def test_the_manual_has_not_drifted():
    script = runpy.run_path(str(ROOT / "docs/update_cli.py"))
    assert script["PAGE"].read_text("utf-8") == script["render"](), "run python docs/update_cli.py"


def test_every_server_option_has_its_variable():
    commands = typer.main.get_command(app).commands
    for name in ("serve", "shard", "router"):
        for option in commands[name].params:
            # Trust is given to one file, never to all that a shell meets.
            if option.param_type_name == "option" and option.name != "trust_pickle":
                assert option.envvar == "SHARDBAG_" + option.opts[0][2:].upper().replace("-", "_")
