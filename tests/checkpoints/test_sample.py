"""Reading a sample of requests."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from shardbag.base.errors import InvalidRequest
from shardbag.checkpoints.sample import read_sample
from shardbag.model.schema import Schema, Table
from shardbag.planner.traffic import with_traffic

REQUEST = {"features": {"a": [[1, 2], []], "b": [[-(2**63)], [4]]}}
KEYS, VALUES, LENGTHS = ["a", "b"], [1, 2, -(2**63), 4], [2, 0, 1, 1]
TENSORS = {"keys": KEYS, "values": torch.tensor(VALUES), "lengths": torch.tensor(LENGTHS)}


def npz(**arrays):
    return lambda file: np.savez(file, **arrays)


def text(content):
    return lambda file: file.write(content.encode())


def read(tmp_path, write):
    with (tmp_path / "sample").open("wb") as file:
        write(file)
    return read_sample(tmp_path / "sample")


@pytest.mark.parametrize(
    ("write", "count"),
    [
        (text(json.dumps(REQUEST, indent=2)), 1),
        (text(json.dumps([REQUEST, {"batch_size": 3}, REQUEST])), 2),
        (text(f"{json.dumps(REQUEST)}\r\n\n" * 3), 3),
        (npz(keys=KEYS, values=VALUES, lengths=LENGTHS), 1),
        (npz(keys=KEYS, values=VALUES, offsets=[0, 2, 2, 3, 4]), 1),
        (lambda file: torch.save(TENSORS | {"dense": torch.zeros(2, 3)}, file), 1),
        (lambda file: torch.save([TENSORS] * 2, file, _use_new_zipfile_serialization=False), 2),
    ],
)
def test_every_form_gives_the_same_batch(tmp_path, write, count):
    found = [(list(b.keys), b.values.tolist(), b.lengths.tolist()) for b in read(tmp_path, write)]
    assert found == [(KEYS, VALUES, LENGTHS)] * count


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (text(""), "it holds no request"),
        (text(json.dumps(REQUEST) + "\n{oops"), "it is not JSON.*line 2 column 2"),
        (text(json.dumps([REQUEST, {"features": {"a": [[1.5]]}}])), "request 2: feature 'a': 1.5"),
        (text('{"features": {"a": [[1]], "a": [[2]]}}'), "'a' is given twice"),
        (lambda file: file.write(b"\xff\xfe\x00"), "it is not JSON"),
        (npz(values=VALUES), "it must hold `keys`, `values`"),
        (npz(keys=KEYS, values=VALUES, lengths=[1, 1]), ".*the lengths sum to 2"),
        (npz(keys=np.array(KEYS, object), values=VALUES), "it is not an intact .npz of plain"),
        (lambda file: torch.save(TENSORS | {"x": Path("x")}, file), ".*holds Python objects"),
        (text("PK\x03\x04 cut short"), "it is damaged"),
    ],
)
def test_a_bad_sample_is_named(tmp_path, write, message):
    with pytest.raises(InvalidRequest, match=rf"^requests .*sample: {message}"):
        read(tmp_path, write)


def test_a_bag_that_samples_share_counts_once(tmp_path):
    features = {"a": [[1, 2, 3, 4, 5, 6]], "b": [[1], [2], [3], [4]]}
    request = {"features": features, "inverse_indices": {"a": [0, 0, 0, 0], "b": [0, 1, 2, 3]}}
    schema = Schema(tuple(Table(key, 9, 4, (key,), "sum") for key in KEYS))
    measured = with_traffic(schema, read(tmp_path, text(json.dumps(request))))
    assert [table.ids_per_bag for table in measured.tables] == [1.5, 1]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidRequest, match="absent: cannot read it: No such file"):
        read_sample(tmp_path / "absent")
