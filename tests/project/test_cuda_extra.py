"""The kernel works with the Triton that the `cuda` extra installs, which is newer than ours.

This downloads it, so it is not among the kernel tests, which `make gpu-check` runs offline.
"""

import os
import subprocess
import sys
import tomllib

import pytest

from tests.support.cluster import ROOT

pytestmark = pytest.mark.heavy

# Only torch's CUDA build declares this, and the tests install its CPU build.
TORCH, TRITON = "2.13.0", "3.7.1"
KERNEL_TESTS = ROOT / "tests/shards/kernels"


@pytest.fixture(scope="module")
def env():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"torch=={TORCH}" in project["optional-dependencies"]["cuda"], "update TORCH and TRITON"
    folder = ROOT / ".venv" / f"triton-{TRITON}"
    if not (installed := folder / ".installed").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.check_call([*pip, "--target", folder, f"triton=={TRITON}"])
        installed.touch()
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    ask = [sys.executable, "-c", "import triton; print(triton.__version__)"]
    assert subprocess.check_output(ask, env=env, text=True).strip() == TRITON
    return env


@pytest.mark.parametrize(
    "tests",
    [
        ["test_compile.py"],
        ["test_pooling.py", "test_triton_stores.py", "-k", "triton-cpu or test_triton_stores"],
    ],
    ids=["compiled", "interpreted"],
)
def test_the_kernel_tests_pass(env, tests):
    subprocess.check_call([sys.executable, "-m", "pytest", *tests], cwd=KERNEL_TESTS, env=env)
