"""A JSON lookup's size is judged from its punctuation, and never too harshly."""

import json
import random

import pytest

from shardbag import InvalidRequest
from shardbag.request.json_lookup import read_fields, request_from
from shardbag.request.json_sizes import parsed_bytes
from shardbag.request.request import Limits

TEXTS = ["a", "[[", ",:,", '"', "\\", '\\"[', "é]", '"weights"']


@pytest.mark.parametrize("seed", range(40))
def test_a_request_at_every_limit_passes_and_one_more_sample_does_not(seed, monkeypatch):
    monkeypatch.setattr("shardbag.request.json_sizes._CHUNK_BYTES", 7)
    draw = random.Random(seed)
    size, ids = draw.randint(2, 30), draw.choice([TEXTS, [1, -20]])
    names = draw.sample(TEXTS, draw.randint(1, 4))
    features = {n: [draw.choices(ids, k=draw.randint(0, 9)) for _ in range(size)] for n in names}
    fields = {"features": features, "tables": TEXTS}
    if seed % 2:
        fields["weights"] = {n: [[0.5] * len(bag) for bag in features[n]] for n in names}
    text = json.dumps(fields, indent=draw.choice([None, 1]), ensure_ascii=False).encode()
    request = request_from(read_fields(text))
    assert parsed_bytes(text, Limits(max_batch_size=size, max_keys=4, max_ids=request.num_ids))
    with pytest.raises(InvalidRequest, match=f"has {size} samples"):
        parsed_bytes(text, Limits(max_batch_size=size - 1))


@pytest.mark.parametrize(
    ("features", "flag"),
    [({"a": [[1] * 300]}, "--max-ids"), ({str(n): [] for n in range(400)}, "--max-keys")],
)
def test_far_too_many_ids_or_keys_are_refused(features, flag):
    with pytest.raises(InvalidRequest, match=flag):
        parsed_bytes(json.dumps({"features": features}).encode(), Limits(max_ids=99, max_keys=99))
