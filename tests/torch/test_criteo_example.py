"""examples/criteo.py, from a file to served predictions."""

import math
import re
import sys

import pytest

from examples import criteo
from shardbag.store.directory import ModelDirectory
from tests.support.cluster import ROOT

CLICKS = ROOT.parent / "shared" / "data" / "criteo" / "clicks.csv"
SAMPLE = ["1", "3", "", "-2", *["0"] * 10, "ffffffff", "", "0000001a", *["00000007"] * 23]


def write(path, rows, delimiter="\t", end="\n", start=""):
    path.write_bytes((start + "".join(delimiter.join(row) + end for row in rows)).encode())
    return path


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([SAMPLE] * 12, {}),
        ([[*SAMPLE, ""]] * 12, {}),
        ([[], *[SAMPLE] * 12, [""] * 40], {"end": "\r\n", "start": "\ufeff"}),
        ([["Id", *criteo.COLUMNS], *[["9", *SAMPLE]] * 12], {"delimiter": ","}),
        ([criteo.COLUMNS[::-1], *[SAMPLE[::-1]] * 12], {"delimiter": ";"}),
    ],
    ids=["original", "trailing tab", "windows", "kaggle", "reordered"],
)
def test_reads_each_layout(tmp_path, rows, options):
    clicks = criteo.read_clicks(write(tmp_path / "day", rows, **options), limit=11)
    assert clicks.labels.tolist() == [1] * 11
    assert clicks.dense[-1].tolist() == pytest.approx([math.log(4)] + [0] * 12)
    features = clicks.features()
    assert features["C1"].values().tolist() == [2**32 - 1] * 11
    assert features["C2"].lengths().tolist() == [0] * 11
    assert clicks.features(modulo=10)["C3"].values().tolist() == [6] * 11


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (SAMPLE[1:], "line 3 has 39 columns, not 40"),
        ([*SAMPLE[:-1], "1.2E+45"], "line 3, column C26: '1.2E+45' is not an id"),
        (["yes", *SAMPLE[1:]], "line 3, column Label: 'yes' is not 0 or 1"),
    ],
)
def test_names_the_line_that_it_cannot_read(tmp_path, monkeypatch, row, message):
    path = write(tmp_path / "day", [SAMPLE, SAMPLE, row])
    monkeypatch.setattr(sys, "argv", ["criteo.py", str(path)])
    with pytest.raises(SystemExit, match=re.escape(message)):
        criteo.main()


@pytest.mark.skipif(not CLICKS.exists(), reason="../shared/data is absent")
def test_serves_real_clicks_by_their_raw_ids(tmp_path, monkeypatch, capsys):
    # The same samples in the form of Criteo's own files.
    rows = [line.split(",")[1:] for line in CLICKS.read_text().splitlines()[1:]]
    original = criteo.read_clicks(write(tmp_path / "train.txt", rows), 10_000)
    for ours, theirs in zip(criteo.read_clicks(CLICKS, 10_000), original, strict=True):
        assert ours.equal(theirs)
    assert original.ids.max() >= 2**31

    monkeypatch.setattr(sys, "argv", ["criteo.py", str(CLICKS), str(tmp_path / "m"), "--shards=1"])
    criteo.main()
    printed = capsys.readouterr().out
    assert "Read 1999 samples, 418 of them clicks" in printed
    assert float(re.search(r"logits: (\S+)", printed)[1]) <= 1e-4
    assert float(re.search(r"Served 200 .* log loss (\S+)", printed)[1]) < math.log(2)
    assert {t.ids for t in ModelDirectory(tmp_path / "m").newest().schema.tables} == {"modulo"}
