import os
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from shardbag.base.errors import InvalidModel
from shardbag.cli.main import main
from shardbag.store.activations import ActivationLog
from shardbag.store.arrays.update import publish_update
from shardbag.store.backends.local import LocalDraft, LocalFiles
from shardbag.store.compact import compact
from shardbag.store.directory import ModelDirectory
from shardbag.store.prune import prune
from tests.store.models import (
    column,
    data_file,
    flip_bit,
    just_before,
    read_back,
    set_row,
    table,
    write,
    write_zeros,
)
from tests.support.cluster import run
from tests.support.versions import History


@pytest.fixture
def directory(tmp_path):
    """A full version and an update, twice over."""
    for value in 1, 2:
        write_zeros(tmp_path)
        set_row(tmp_path, 0, value)
    return ModelDirectory(tmp_path)


def test_compaction_gives_each_rows_last_value_across_blocks(tmp_path):
    # Rows of 80 bytes: row 52428 lies across the end of the first block.
    _, rows = write(tmp_path, table("big", 60_000, 17), table("b"))
    random = np.random.default_rng(1)
    for ids in [52427, 52428, 0], [59_999, 52428], [52429, 0]:
        rows["big"][ids] = random.standard_normal((len(ids), 17), np.float32)
        publish_update(tmp_path, {"big": (ids, rows["big"][ids])})
    folded = compact(ModelDirectory(tmp_path))
    assert (folded.version, folded.parent, folded.requires) == (5, None, ())
    np.testing.assert_equal(read_back(tmp_path), rows)
    assert compact(ModelDirectory(tmp_path)) is None


def test_compaction_does_not_give_damage_a_fresh_checksum(tmp_path, directory):
    base = directory.manifest(3)
    flip_bit(data_file(tmp_path, base), base.data.extents["a"].offset + 16)
    with pytest.raises(InvalidModel, match="is corrupt"):
        compact(directory)
    assert sorted(os.listdir(tmp_path)) == list("1234")


def test_updates_that_overtake_a_compaction_are_in_every_wanted_version(
    tmp_path, directory, monkeypatch
):
    def overtake_again():
        assert (directory.versions()[-1], directory.wanted().version) == (6, 5)
        assert prune(directory, 1) == [1, 2]
        assert column(tmp_path, set_row(tmp_path, 2, 8)) == [2, 7, 8, 0, 0]

    def overtake():
        set_row(tmp_path, 1, 7)
        just_before(monkeypatch, ModelDirectory, "append", overtake_again)

    just_before(monkeypatch, LocalDraft, "commit", overtake)
    assert compact(directory).version == directory.wanted().version == 9
    assert [link.version for link in directory.chain(9)] == [6, 8, 9]
    assert prune(directory, 1) == [3, 4, 5, 7]
    assert column(tmp_path) == [2, 7, 8, 0, 0]


def test_a_compaction_never_replaces_a_newer_import(tmp_path, directory, monkeypatch):
    just_before(monkeypatch, LocalDraft, "commit", lambda: write_zeros(tmp_path))
    with pytest.raises(InvalidModel, match=r"full version 5 was added .* compaction was dropped"):
        compact(directory)
    assert (directory.versions()[-1], column(tmp_path)) == (5, [0] * 5)


@pytest.mark.parametrize(
    ("keep", "pinned", "left"),
    [(1, None, [3, 4]), (2, None, [3, 4]), (3, None, [1, 2, 3, 4]), (1, 1, [1, 3, 4])],
)
def test_prune_keeps_the_newest_the_pinned_and_their_parents(directory, keep, pinned, left):
    wanted = directory.activate(pinned)
    prune(directory, keep)
    assert (directory.versions(), directory.wanted()) == (left, wanted)


def test_numbers_and_identity_outlive_a_prune(tmp_path, directory):
    model_id = directory.manifest(1).model_id
    compact(directory)
    assert prune(directory, 1) == [1, 2, 3, 4]
    later = write_zeros(tmp_path)
    assert (later.version, later.model_id) == (6, model_id)


def test_prune_does_not_trust_a_version_that_is_not_whole(tmp_path, directory):
    os.truncate(data_file(tmp_path, write_zeros(tmp_path)), 10)
    with pytest.raises(InvalidModel, match=r"nothing was removed.* is truncated"):
        prune(directory, 1)
    assert directory.versions() == [1, 2, 3, 4, 5]


def test_a_stalled_publisher_cannot_take_a_pruned_number(tmp_path, directory, monkeypatch):
    def overtake():
        set_row(tmp_path, 1, 7)
        compact(directory)
        prune(directory, 1)

    just_before(monkeypatch, LocalDraft, "commit", overtake)
    assert set_row(tmp_path, 2, 8) == 7
    assert column(tmp_path) == [2, 7, 8, 0, 0]


def test_a_pin_that_beats_a_prune_is_spared(tmp_path, directory, monkeypatch):
    just_before(monkeypatch, ActivationLog, "append", lambda: directory.activate(2))
    assert prune(directory, 1) == []
    assert column(tmp_path, directory.wanted().version) == [1, 0, 0, 0, 0]


def test_a_version_cannot_be_pinned_while_it_is_pruned_but_once_restored(
    tmp_path, directory, monkeypatch
):
    def pin():
        shutil.copytree(tmp_path / "1", tmp_path / "backup")
        with pytest.raises(InvalidModel, match="has no version 1"):
            directory.activate(1)

    just_before(monkeypatch, LocalFiles, "remove_version", pin)
    assert prune(directory, 1) == [1, 2]
    (tmp_path / "backup").rename(tmp_path / "1")
    assert directory.activate(1)[:3] == (1, 1, True)


def test_another_machines_draft_is_left_alone_for_a_day(tmp_path, directory):
    draft = tmp_path / ".shardbag-draft-2-uid-elsewhere"
    draft.mkdir()
    assert prune(directory, 1) == []
    os.utime(draft, (0, 0))
    assert prune(directory, 1) == [1, 2]
    assert not draft.exists()


def test_publishing_compacting_and_pruning_at_once_lose_nothing(tmp_path):
    write_zeros(tmp_path, 30)
    with ThreadPoolExecutor(2) as pool:
        updates = [pool.submit(set_row, tmp_path, row, row + 1) for row in range(30)]
        while not all(update.done() for update in updates):
            compact(ModelDirectory(tmp_path))
            prune(ModelDirectory(tmp_path), 1)
    assert len({update.result() for update in updates}) == 30
    assert column(tmp_path) == list(range(1, 31))


def test_the_commands_say_what_they_did(tmp_path, directory, monkeypatch, capsys):
    def shardbag(command, *arguments):
        monkeypatch.setattr(sys, "argv", ["shardbag", command, str(tmp_path), *arguments])
        monkeypatch.setattr(os, "_exit", sys.exit)
        with suppress(SystemExit):
            main()
        return "".join(capsys.readouterr())

    assert shardbag("activate", "1").startswith("Pinned version 1.")
    assert shardbag("activate", "v2").startswith("error: VERSION must be")
    assert shardbag("compact").startswith("Wrote the full version 5.\nVersion 1 stays pinned")
    lines = shardbag("inspect", "--check").splitlines()
    assert lines[0].endswith("every row checked, pinned")
    assert "updates 1 row of version 3" in lines[3]
    assert shardbag("prune", "--keep=0") == "error: at least 1 version must be kept, not 0\n"
    assert shardbag("prune", "--keep=1") == "Removed: 2-4. Kept: 1, 5.\n"
    assert shardbag("activate", "latest") == "Following the newest version, which is 5.\n"


def test_a_suggested_command_can_be_pasted_into_a_shell(tmp_path):
    path = History(tmp_path / "my model; $(x)").path
    printed = run("activate", path, 1).stdout
    with pytest.raises(InvalidModel) as refusal:
        publish_update(path, {})
    for text in (printed, str(refusal.value)):
        assert shlex.split(text.split("`")[1]) == ["shardbag", "activate", str(path), "latest"]
