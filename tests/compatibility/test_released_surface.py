"""Names, arguments, flags and proto fields of the release stay. New optional ones may come."""

import json

import pytest
import torch

import shardbag.torch
from tests.compatibility import surface
from tests.compatibility.release import PINS
from tests.support.cluster import Cluster

RELEASED = json.loads((PINS / "surface.json").read_text())
# `model=` is now also a served model's name, so the signature cannot show these. A call does.
SHOWN_BY_CALLS = {
    "shardbag.torch.attach is a function that needs ['model', 'address']",
    "shardbag.torch.attach takes model at 0",
}


@pytest.mark.parametrize("part", surface.PARTS)
def test_all_that_was_true_of_the_release_is_true_today(part):
    lost = sorted(set(RELEASED[part]) - set(surface.PARTS[part]()) - SHOWN_BY_CALLS)
    assert not lost, "no longer true:\n" + "\n".join(lost)


def test_attach_takes_its_module_by_position_or_as_model(tmp_path):
    table, ids = torch.nn.Embedding(5, 4), torch.tensor([3, 1])
    shardbag.torch.export(table, tmp_path)
    with Cluster(tmp_path, 1) as cluster:
        for attached in (
            shardbag.torch.attach(table, cluster.address),
            shardbag.torch.attach(table, address=cluster.address),
            shardbag.torch.attach(model=table, address=cluster.address),
        ):
            assert attached is not table and torch.equal(attached(ids), table(ids))
