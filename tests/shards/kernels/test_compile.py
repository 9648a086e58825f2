"""The Triton kernel compiles for GPUs that are not here."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.mark.heavy
def test_every_variant_compiles_with_four_wide_loads_in_flight(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env |= {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_variants.py")

    def compile_for(capability):
        return json.loads(subprocess.check_output([sys.executable, script, capability], env=env))

    with ThreadPoolExecutor() as threads:
        sm_80, sm_90 = threads.map(compile_for, ["80", "90"])
    # Four dtypes of rows by two of sums, and none for batch size, dim, weights or alignment.
    variant = {"magic": b"\x7fELF".hex(), "loads_in_flight": 4}
    assert sm_80 == [variant | {"target": "sm_80"}] * 8
    assert sm_90 == [variant | {"target": "sm_90"}] * 8
