"""`shardbag import`. Heavy modules are imported late, so that other commands start quickly."""

import shlex
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardbag.core.schema import Dtype, Pooling
from shardbag.core.sizes import format_bytes

if TYPE_CHECKING:
    from shardbag.checkpoints.importer import ImportedTable, ImportReport, Loss
    from shardbag.checkpoints.tensors import Tensor

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        envvar="SHARDBAG_CONFIG",
        help="A YAML or JSON file that lists the tables; `shardbag inspect` drafts one.",
    ),
]
PoolingOption = Annotated[
    Pooling | None,
    typer.Option(
        "--pooling",
        envvar="SHARDBAG_POOLING",
        case_sensitive=False,
        help="The pooling of every table that does not state its own.",
    ),
]
DtypeOption = Annotated[
    Dtype | None,
    typer.Option(
        "--dtype",
        envvar="SHARDBAG_DTYPE",
        case_sensitive=False,
        help="How to store every table that does not state its own. Default: as in the checkpoint.",
    ),
]
# No environment variable: trust is for one file, not for every file that a shell later meets.
TrustOption = Annotated[
    bool,
    typer.Option(
        "--trust-pickle", help="Load a pickled module, which runs whatever code the file names."
    ),
]
CheckpointArgument = Annotated[
    Path,
    typer.Argument(
        metavar="CHECKPOINT",
        help="A torch.save or safetensors file, or the folder of a sharded checkpoint.",
    ),
]


def import_command(
    checkpoint: CheckpointArgument,
    model_dir: Annotated[str, typer.Argument(help="The model directory; created if need be.")],
    config: ConfigOption = None,
    pooling: PoolingOption = None,
    dtype: DtypeOption = None,
    requests: Annotated[
        Path | None,
        typer.Option(help="A sample of real requests, whose traffic is kept for the planner."),
    ] = None,
    trust_pickle: TrustOption = False,
) -> None:
    """Add a checkpoint's tables to a model directory, as its next version."""
    run_import(checkpoint, model_dir, config, pooling, dtype, requests, trust_pickle)


def run_import(
    checkpoint: str | Path,
    model_dir: str | Path,
    config: Path | None,
    pooling: Pooling | None,
    dtype: Dtype | None,
    requests: Path | None = None,
    trust_pickle: bool = False,
) -> "ImportReport":
    """Import with a progress bar on stderr, then print the report."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    from shardbag.checkpoints.importer import import_checkpoint

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with _unwind_on_sigterm(), bar:
        task = bar.add_task("Importing", total=None)
        report = import_checkpoint(
            checkpoint,
            model_dir,
            config=config,
            pooling=pooling,
            dtype=dtype,
            requests=requests,
            trust_pickle=trust_pickle,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    _print_report(report, model_dir)
    return report


def _print_report(report: "ImportReport", model_dir: str | Path) -> None:
    from shardbag.cli.show_model import print_tables, printable
    from shardbag.store.directory import ModelDirectory

    manifest = report.manifest
    errors = [_describe_loss(item.loss) for item in report.tables]
    print_tables(manifest.schema, errors)
    for item in report.tables:
        for note in _notes(item):
            typer.echo(f"Note: table {item.table.name!r} {note}.")
    for tensor in report.skipped_tables:
        typer.echo(f"Skipped {printable(tensor.name)} {list(tensor.shape)}: not in a config.")
    if report.skipped_others:
        typer.echo(printable(_describe_others(report.skipped_others)))
    typer.echo(
        f"Imported version {manifest.version} of {manifest.name!r} into {model_dir} "
        f"({format_bytes(manifest.data.size)})."
    )
    wanted = ModelDirectory(model_dir).wanted()
    if wanted.is_pinned:
        typer.echo(
            f"Version {wanted.version} is pinned, so version {manifest.version} is not served "
            f"until `shardbag activate {shlex.quote(str(model_dir))} latest`."
        )


def _notes(item: "ImportedTable") -> Iterator[str]:
    table = item.table
    if table.pooling != "none" and item.source.name.split(".")[-3:-2] == ["embeddings"]:
        yield (
            "seems to be from an EmbeddingCollection, whose row per id is 'pooling: none'; "
            "here its rows are pooled"
        )
    if table.ids == "zch":
        yield (
            "maps raw ids by ZCH. No checkpoint records an input_hash_func: "
            "if the model has one, callers must apply it to the ids that they send"
        )
    if table.position_weights:
        yield "applies the model's position weights itself, so callers send no weights for it"


def _describe_loss(loss: "Loss") -> str:
    if not loss.max_error:
        return "exact"
    return f"max {loss.max_error:.2g}, rms {100 * loss.relative_error:.2g}%"


def _describe_others(tensors: Sequence["Tensor"]) -> str:
    names = ", ".join(tensor.name for tensor in tensors[:2]) + (", ..." if tensors[2:] else "")
    return f"Skipped other tensors: {len(tensors)} ({names})."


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
