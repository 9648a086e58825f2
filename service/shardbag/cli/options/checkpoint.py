"""Options of the commands that read a checkpoint."""

from pathlib import Path
from typing import Annotated

import typer

from shardbag.model.schema import Dtype, Pooling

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
