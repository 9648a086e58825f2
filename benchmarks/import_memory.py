"""Measures the memory of `shardbag import` on a large checkpoint, and the speed of checking it.

    python benchmarks/import_memory.py [--gib 4] [--folder DIR]

Linux only. Needs twice the checkpoint's size on disk, and removes its files at the end.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from shutil import rmtree

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from shardbag.base.sizes import format_bytes
from shardbag.model.plan import Piece
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import pack_rows
from shardbag.store.rows import map_pieces

DIM = 128
IMPORT = (
    "import sys; from shardbag.cli.commands.import_ import run_import; "
    "run_import(sys.argv[1:2], sys.argv[2], pooling='sum', dtype=sys.argv[3])"
)
FORMS = {
    "model.pt": torch.save,
    "legacy.pt": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "model.safetensors": save_file,
    "distributed": lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True),
}


def memory(pid: int | str, field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def measure_import(checkpoint: Path, model: Path, dtype: str) -> str:
    """Private memory is sampled. The kernel's own peak, mapped files included, bounds it."""
    command = [sys.executable, "-c", IMPORT, str(checkpoint), str(model), dtype]
    start, private, resident = time.perf_counter(), 0, 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            private = max(private, memory(process.pid, "RssAnon"))
            resident = max(resident, memory(process.pid, "VmHWM"))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"the import failed with status {process.returncode}")
    seconds = time.perf_counter() - start
    return f"{format_bytes(private)} private, {format_bytes(resident)} resident, {seconds:.0f} s"


def measure_check(model: Path, tables: dict[str, torch.Tensor]) -> str:
    """Map every row as a shard would, and compare each table's last rows with their source."""
    directory = ModelDirectory(model)
    manifest = directory.newest()
    stored = manifest.schema.tables
    pieces = [Piece(table.name, 0, table.num_embeddings, 0) for table in stored]
    before, start = memory("self", "RssAnon"), time.perf_counter()
    mapped = map_pieces(directory, manifest, pieces)
    speed = manifest.data.size / (time.perf_counter() - start)
    growth = memory("self", "RssAnon") - before
    for table, offset in zip(stored, mapped.offsets, strict=True):
        last = pack_rows(tables[table.name][-100:].numpy(), table.dtype).ravel()
        np.testing.assert_array_equal(mapped.buffer[: offset + table.nbytes][-len(last) :], last)
    return f"checked at {format_bytes(speed)}/s with {format_bytes(max(growth, 0))} more private"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=4, help="the size of the large table")
    parser.add_argument("--folder", help="where to put the files; default: the temporary folder")
    options = parser.parse_args()

    torch.manual_seed(0)
    rows = int(options.gib * 2**30) // (4 * DIM)
    # The small table comes second, so that it lies past any 32-bit offset.
    tables = {"large": torch.rand(rows, DIM), "small": torch.rand(1000, DIM)}
    state = {f"embedding_bags.{name}.weight": values for name, values in tables.items()}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for name, save in FORMS.items():
            saved, model = Path(folder, "saved"), Path(folder, "imported")
            saved.mkdir()
            save(state, checkpoint := saved / name)
            for dtype in "fp32", "int8":
                imported = measure_import(checkpoint, model, dtype)
                print(f"{name} to {dtype}: {imported}; {measure_check(model, tables)}", flush=True)
                rmtree(model)
            rmtree(saved)


if __name__ == "__main__":
    main()
