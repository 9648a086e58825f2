"""The compiled module's tests again, under AddressSanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hatch_build import compile_module


@pytest.mark.parametrize("flags", [[], ["-DSHARDBAG_PORTABLE"]], ids=["dispatched", "portable"])
@pytest.mark.heavy
def test_no_memory_is_misused(flags, tmp_path, monkeypatch):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(runtime).is_absolute():
        pytest.skip("needs gcc's libasan")
    monkeypatch.setenv("CC", "gcc")
    module = tmp_path / "_compiled.abi3.so"
    compile_module(module, "-fsanitize=address", "-O1", "-g", "-Wall", "-Werror", *flags)
    env = os.environ | {
        "SHARDBAG_TEST_NATIVE": str(module),
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little as it exits
        "PYTHONMALLOC": "malloc",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    folder = Path(__file__).parent
    options = ["-q", "-s", "-k", "compiled", f"--confcutdir={folder}", "--assert=plain"]
    tests = [folder / f"test_{name}.py" for name in ("rows", "bags", "keys", "places")]
    command = [sys.executable, "-m", "pytest", *options, *tests]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
