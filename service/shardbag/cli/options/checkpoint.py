"""Options of the commands that read a checkpoint."""

from pathlib import Path
from typing import Annotated

import typer

from shardbag.cli.options.client import option
from shardbag.model.keyed import UnknownPolicy
from shardbag.model.schema import Dtype, Pooling

ConfigOption = Annotated[
    Path | None,
    option("config", "A YAML or JSON file that lists the tables; `shardbag inspect` drafts one."),
]
PoolingOption = Annotated[
    Pooling | None,
    option(
        "pooling", "The pooling of every table that does not state its own.", case_sensitive=False
    ),
]
DtypeOption = Annotated[
    Dtype | None,
    option(
        "dtype",
        "How to store every table that does not state its own. Default: as in the checkpoint.",
        case_sensitive=False,
    ),
]
# No environment variable: trust is for one file, not for every file that a shell later meets.
TrustOption = Annotated[
    bool,
    typer.Option(
        "--trust-pickle", help="Load a pickled module, which runs whatever code the file names."
    ),
]
UnknownOption = Annotated[
    UnknownPolicy | None,
    option(
        "unknown",
        "What a key gets that its table lacks, where the table does not say. Default: error.",
        case_sensitive=False,
    ),
]
InputHashSizeOption = Annotated[
    int | None,
    option(
        "input-hash-size",
        "For ZCH tables that were sharded: their modules' input_hash_size.",
        min=0,
        max=2**63 - 1,
    ),
]
CheckpointArgument = Annotated[
    list[Path],
    typer.Argument(
        metavar="CHECKPOINT...",
        help="A torch.save, safetensors, NumPy or Parquet file, or the folder of a sharded "
        "checkpoint or of a Parquet table. Several make one model.",
    ),
]
