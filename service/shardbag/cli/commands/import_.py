"""`shardbag import`. Heavy modules are imported late, so that other commands start quickly."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from shardbag.cli.options.checkpoint import (
    CheckpointArgument,
    ConfigOption,
    DtypeOption,
    InputHashSizeOption,
    PoolingOption,
    TrustOption,
    UnknownOption,
)


def import_command(
    checkpoint: CheckpointArgument,
    model_dir: Annotated[str, typer.Argument(help="The model directory; created if need be.")],
    config: ConfigOption = None,
    pooling: PoolingOption = None,
    dtype: DtypeOption = None,
    unknown: UnknownOption = None,
    input_hash_size: InputHashSizeOption = None,
    requests: Annotated[
        Path | None,
        typer.Option(help="A sample of real requests, whose traffic is kept for the planner."),
    ] = None,
    trust_pickle: TrustOption = False,
    short_updates: Annotated[
        bool,
        typer.Option(
            "--short-updates",
            help="Let its row updates list only the tables they change; 0.1.0 cannot read those.",
        ),
    ] = False,
) -> None:
    """Add a checkpoint's tables to a model directory, as its next version."""
    run_import(
        checkpoint,
        model_dir,
        config=config,
        pooling=pooling,
        dtype=dtype,
        unknown=unknown,
        input_hash_size=input_hash_size,
        requests=requests,
        trust_pickle=trust_pickle,
        short_updates=short_updates,
    )


def run_import(checkpoints: Sequence[str | Path], model_dir: str | Path, **options: Any) -> None:
    """Import with a progress bar on stderr, then print the report."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    from shardbag.checkpoints.importer import import_checkpoint
    from shardbag.cli.render.import_report import print_import

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with _unwind_on_sigterm(), bar:
        task = bar.add_task("Importing", total=None)
        report = import_checkpoint(
            checkpoints,
            model_dir,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
            **options,
        )
    print_import(report, model_dir)


@contextmanager
def _unwind_on_sigterm() -> Iterator[None]:
    """Let SIGTERM remove the unfinished version, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
