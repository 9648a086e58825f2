"""Mutated manifests and activation records, signed again so that they get past the checksum.

Each must give a result that works, or an InvalidModel. FUZZ_EXAMPLES sets the count for each test.
"""

import json
import os
import time
import tracemalloc
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import shardbag
from shardbag.base.errors import Error, InvalidModel
from shardbag.base.signed_json import signed
from shardbag.messages.models import encode_model
from shardbag.model.id_map import IdMap
from shardbag.model.model import Model
from shardbag.model.schema import Schema, Table
from shardbag.planner.planner import make_plan
from shardbag.store.activations import decode_record
from shardbag.store.directory import ModelDirectory
from shardbag.store.lines import keep, line_heads
from shardbag.store.manifest import decode_manifest, encode_manifest
from shardbag.store.rows import map_pieces
from shardbag.store.updates import read_update
from shardbag.store.write import write_model
from shardbag.v1.model_pb2 import Activation

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "120"))
# Far above what any of these small documents needs: only a runaway reaches them.
MOST_CPU_SECONDS, MOST_BYTES = 5, 32 * 2**20

EDGES = [
    -(2**63),
    -16,
    -8,
    -1,
    0,
    1,
    2,
    3,
    7,
    8,
    16,
    2**31,
    2**32,
    2**62,
    2**63 - 1,
    2**63,
    10**400,
]
WORDS = ["", "\0", "\ud800", "../x", "x" * 5000, "a", "k", "keyed", "zch", "none", "short_updates"]
SCALARS = st.one_of(
    st.sampled_from(EDGES), st.sampled_from(WORDS), st.none(), st.booleans(), st.floats(), st.text()
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=5,
)


def fuzz(test):
    quiet = list(HealthCheck)
    options = settings(
        max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=quiet
    )
    return seed(19)(options(test))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Full versions with every kind of table, a long and a short update, and a full record."""
    path, rows = tmp_path_factory.mktemp("fuzz") / "model", np.ones((4, 2), np.float32)
    traffic = (0, 0.0), (2, 0.9), (4, 1.0)
    tables = (
        Table("a", 4, 2, ("a",), "sum", position_weights=((1.0, 2.0),), traffic=traffic),
        Table("z", 4, 2, ("z",), "mean", dtype="int8", ids="zch"),
    )
    ids = np.arange(4)
    write_model(path, Schema(tables), {"a": rows, "z": rows}, {"z": IdMap(ids, ids)})
    shardbag.publish_update(path, {"a": ([1], rows[:1])})
    options = {"unknown": "default", "default_row": [1.0, 2.0], "short_updates": True}
    shardbag.publish(path, {"a": rows, "k": (ids, rows)}, pooling="sum", **options)
    shardbag.publish_update(path, {"k": ([9], rows[:1])}, delete={"k": [2]})
    keep(ModelDirectory(path), 1)
    ModelDirectory(path).activate(3)
    return path


def places(value):
    """Each container inside a document, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(data, text):
    fields = json.loads(text)
    for _ in range(data.draw(st.integers(1, 2))):
        found = list(places(fields))
        holder, key = found[data.draw(st.integers(0, len(found) - 1))]
        change = data.draw(st.sampled_from(["alike", "alike", "alike", "any", "copy", "remove"]))
        if change == "remove":
            del holder[key]
        elif change == "copy":
            other, its_key = found[data.draw(st.integers(0, len(found) - 1))]
            holder[key] = json.loads(json.dumps(other[its_key]))
        else:
            # A value of the same type gets further.
            alike = {int: st.sampled_from(EDGES), str: st.sampled_from(WORDS), float: st.floats()}
            holder[key] = data.draw(alike.get(change == "alike" and type(holder[key]), VALUES))
    return signed(fields)


@contextmanager
def bounded():
    started = time.thread_time()
    tracemalloc.start()
    try:
        with suppress(Error):
            yield
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()
    assert time.thread_time() - started < MOST_CPU_SECONDS


@contextmanager
def replaced(file, change):
    original = file.read_bytes()
    file.write_bytes(change(original))
    try:
        yield
    finally:
        file.write_bytes(original)


def load(directory, version):
    """What a shard does with a version, short of pooling."""
    base, *updates = chain = directory.chain(version)
    plan = make_plan(base.schema, 2)
    for link in chain:
        assert decode_manifest(encode_manifest(link), lambda _: base.schema) == link
        identity = link.model_id, link.name, link.version, link.uid
        encode_model(Model(*identity, link.schema, plan, link.requires))
        str(directory.line_of(link)).encode()
    map_pieces(directory, base, plan.pieces)
    for update in updates:
        read_update(directory, update)


def test_the_originals_load(path):
    for version in range(1, 5):
        load(ModelDirectory(path), version)


@fuzz
@given(version=st.integers(1, 4), data=st.data())
def test_a_mutated_manifest_loads_or_is_refused(path, version, data):
    with replaced(path / f"{version}/manifest.json", partial(mutated, data)), bounded():
        list(line_heads(directory := ModelDirectory(path)))
        load(directory, version)


@fuzz
@given(data=st.data())
def test_a_mutated_record_is_followed_or_refused(path, data):
    with replaced(path / "activations/2.json", partial(mutated, data)), bounded():
        wanted = (directory := ModelDirectory(path)).wanted()
        Activation(epoch=wanted.epoch, version=wanted.version, is_pinned=wanted.is_pinned)
        "".join([wanted.uid, *wanted.kept]).encode()
        for head in line_heads(directory):
            assert head.line.has(head.newest.number)


@fuzz
@given(version=st.integers(1, 4), at=st.integers(0, 2000), cut=st.integers(0, 9), new=st.binary())
def test_spliced_bytes_are_refused_unless_they_change_nothing(path, version, at, cut, new):
    original = ModelDirectory(path).manifest(version)
    text = encode_manifest(original)
    with bounded():
        spliced = text[:at] + new + text[at + cut :]
        assert decode_manifest(spliced, lambda _: original.schema) == original


@pytest.mark.parametrize("decode", [decode_manifest, partial(decode_record, 1)])
def test_nesting_of_any_depth_and_endless_numbers_are_refused(decode):
    values = [b"[" * depth + b"]" * depth for depth in [*range(800, 1000), 10**5]]
    for value in [*values, b"9" * 10**5]:
        with pytest.raises(InvalidModel):
            decode(b'{"format": 1, "requires": [], "tables": ' + value + b"}")
