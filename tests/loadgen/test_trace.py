import gzip
from pathlib import Path

import pytest
import torch

from shardbag.base.errors import InvalidRequest
from shardbag.loadgen.trace import read_trace, replay
from shardbag.loadgen.workload import Feature

# Five samples. a: [1, 2] [] [3] [4] [5]; b: [6] [7, 8] [] [9] []
INDICES = torch.arange(1, 10)
OFFSETS = torch.tensor([0, 2, 2, 3, 4, 5, 6, 8, 8, 9, 9])
LENGTHS = OFFSETS.diff().reshape(2, 5)
PLAIN = [Feature("a", 10, 1, False), Feature("b", 10, 1, False)]
SCORED = [Feature("a", 10, 1, True), Feature("b", 10, 1, False)]


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.pt"
        torch.save(content, path)
        return path

    return save


def contents(requests):
    return [[(a.keys, a.values.tolist(), a.lengths.tolist()) for a in parts] for parts in requests]


@pytest.mark.parametrize("form", ["files", "pair", "gzipped triple"])
def test_a_trace_is_cut_into_whole_batches(save, form):
    if form == "files":
        trace = read_trace(save(INDICES.int()), save(OFFSETS))
    elif form == "pair":
        trace = read_trace(save((INDICES, OFFSETS)))
    else:
        path = save((INDICES, OFFSETS, LENGTHS))
        path.write_bytes(gzip.compress(path.read_bytes()))
        trace = read_trace(path)
    assert contents(replay(trace, PLAIN, batch_size=2)) == [
        [(("a", "b"), [1, 2, 6, 7, 8], [2, 0, 1, 2])],
        [(("a", "b"), [3, 4, 9], [1, 1, 0, 1])],
    ]


def test_raw_ids_are_replayed_and_a_bag_past_its_position_weights_is_refused(save):
    trace = read_trace(save((-INDICES, OFFSETS)))
    raw = [feature._replace(takes_any_id=True, longest_bag=2) for feature in PLAIN]
    assert contents(replay(trace, raw, batch_size=5))[0][0][1] == (-INDICES).tolist()
    with pytest.raises(InvalidRequest, match="'b' a bag of 2 ids, but it has weights for 1 pos"):
        replay(trace, [raw[0], raw[1]._replace(longest_bag=1)], batch_size=5)


def test_weights_follow_their_ids(save):
    trace = read_trace(save(INDICES), save(OFFSETS), save(INDICES.bfloat16() / 2))
    plain, scored = replay(trace, SCORED, batch_size=2)[1]
    assert (plain.keys, plain.values.tolist(), plain.weights) == (("b",), [9], None)
    assert (scored.keys, scored.weights.tolist()) == (("a",), [1.5, 2.0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (INDICES, "does not hold a tuple"),
        ((INDICES.float(), OFFSETS), "holds torch.float32 where a tensor of integers"),
        (([1, 2], OFFSETS), "holds list where"),
        ((INDICES, OFFSETS, LENGTHS + 1), "disagree with its offsets"),
        ((INDICES, OFFSETS, LENGTHS.reshape(5, 2)), "has 5 features, but the model has 2"),
        ((INDICES, OFFSETS[:-1]), "10 offsets, but a model with 2 features"),
        ((INDICES[:-1], OFFSETS), "from 0 to its 8 indices"),
        ((INDICES, torch.tensor([0, 5, 3, 7, 9])), "never fall"),
        ((INDICES + 1, OFFSETS), "feature 'b' the id 10, but its table has 10 rows"),
        ((INDICES - 2, OFFSETS), "feature 'a' the id -1"),
        ((INDICES, torch.tensor([0, 4, 9])), "1 samples, fewer than a batch of 2"),
        ((INDICES, Path("not a tensor")), "not a complete torch.save file of plain tensors"),
    ],
)
def test_a_bad_trace_is_refused(save, content, message):
    with pytest.raises(InvalidRequest, match=message):
        replay(read_trace(save(content)), PLAIN, batch_size=2)


@pytest.mark.parametrize(
    ("features", "weights", "message"),
    [
        (SCORED, None, "feature 'a' takes weights"),
        (PLAIN, torch.ones(9), "no feature of the model takes them"),
        (SCORED, torch.ones(8), "8 weights for 9 indices"),
        (SCORED, torch.ones(9) / 0, "not finite"),
    ],
)
def test_weights_must_fit_the_model(save, features, weights, message):
    path = None if weights is None else save(weights)
    with pytest.raises(InvalidRequest, match=message):
        replay(read_trace(save((INDICES, OFFSETS)), weights=path), features, batch_size=2)


def test_a_missing_or_cut_off_file_is_named(save, tmp_path):
    with pytest.raises(InvalidRequest, match=r"cannot read .*gone\.pt: No such file"):
        read_trace(tmp_path / "gone.pt")
    path = save((INDICES, OFFSETS))
    for damaged in (path.read_bytes()[:200], gzip.compress(path.read_bytes())[:200], b""):
        path.write_bytes(damaged)
        with pytest.raises(InvalidRequest, match=rf"{path.name} is not a complete"):
            read_trace(path)
