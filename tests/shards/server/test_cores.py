"""A cgroup's CPU quota bounds the threads, as the files of cgroup v2 state it."""

import pytest

from shardbag_shards.server.cores import usable_cores


@pytest.mark.parametrize(
    ("own", "limits", "cores"),
    [
        ("/", {".": "250000 100000"}, 3),
        ("/", {".": "max 100000"}, 64),
        ("/pod/box", {"pod": "200000 100000", "pod/box": "max 100000"}, 2),
        ("/pod/box", {"pod/box": "9000000 100000"}, 64),
        (None, {}, 64),
    ],
)
def test_the_tightest_quota_counts(tmp_path, monkeypatch, own, limits, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    files = {f"sys/fs/cgroup/{group}/cpu.max": text for group, text in limits.items()}
    for name, text in (files | ({"proc/self/cgroup": f"0::{own}"} if own else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores
