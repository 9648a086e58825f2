"""What the Triton kernel compiles to, for GPUs that are not here."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

# For the bits of a stored value and of a sum: the bits of each store that the variant can choose.
STORES = {
    (32, 32): [32, 64, 128],
    (16, 32): [32, 64, 128],
    (8, 32): [32, 64, 128],
    (4, 32): [32, 64, 128],
    (32, 16): [16, 32, 64],
    (16, 16): [16, 32, 64, 128],
    (8, 16): [16, 32, 64],
    (4, 16): [16, 32, 64, 128],
}


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    env["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("cubins"))
    script = Path(__file__).with_name("compile_variants.py")

    def compile_for(capability):
        return json.loads(subprocess.check_output([sys.executable, script, capability], env=env))

    with ThreadPoolExecutor() as threads:
        sm_80, sm_90 = threads.map(compile_for, ["80", "90"])
    return sm_80 + sm_90


def test_only_the_dtypes_of_rows_and_sums_pick_a_variant(variants):
    compiled = [(each["target"], (each["row_bits"], each["sum_bits"])) for each in variants]
    assert sorted(compiled) == sorted(product(["sm_80", "sm_90"], STORES))
    assert {variant["magic"] for variant in variants} == {b"\x7fELF".hex()}


def test_four_loads_of_16_bytes_are_in_flight(variants):
    assert {variant["loads_in_flight"] for variant in variants} == {4}


def test_no_variant_spills_or_takes_more_than_128_registers(variants):
    for variant in variants:
        assert variant["registers"] <= 128, variant
        assert variant["spilled_bytes"] == 0, variant


def test_a_lane_can_store_all_its_sums_in_vectors_of_each_size(variants):
    for variant in variants:
        bits_per_lane = 128 // variant["row_bits"] * variant["sum_bits"]
        sizes = STORES[variant["row_bits"], variant["sum_bits"]]
        assert variant["stores_by_bits"] == {str(bits): bits_per_lane // bits for bits in sizes}


def test_the_compiler_takes_no_alignment_on_trust(variants):
    """Triton checks these two at each launch. Ids, offsets and weights may start anywhere."""
    for variant in variants:
        assert variant["aligned_arguments"] == ["rows", "sums"]
        assert variant["hints"] == []
