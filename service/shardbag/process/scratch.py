"""A temporary directory that goes with this process, even after `kill -9`."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardbag.base.errors import Error

# Its input ends when this process does, however that happens.
_SWEEPER = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


@contextmanager
def scratch_directory() -> Iterator[Path]:
    try:
        path = tempfile.mkdtemp(prefix="shardbag-")
    except OSError as error:
        raise Error(f"cannot make a temporary directory: {error.strerror}; set TMPDIR") from None
    try:
        command = [sys.executable, "-I", "-S", "-c", _SWEEPER, path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
            yield Path(path)
    finally:
        shutil.rmtree(path, ignore_errors=True)
