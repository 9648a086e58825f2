"""Which versions make a line, and `keep`, `revert` and `base=` on the writing side."""

import random
import shutil

import pytest

from shardbag import InvalidModel, publish_update
from shardbag.store.directory import ModelDirectory
from shardbag.store.lines import keep, line_heads, revert
from shardbag.store.prune import prune
from shardbag.store.root import Root
from tests.compatibility.release import PINS
from tests.support.versions import random_update


def lines_of(directory):
    return {str(head.line): head.newest.number for head in line_heads(directory)}


@pytest.mark.parametrize("seed", range(4))
def test_lines_follow_any_history(history, seed):
    draw, directory = random.Random(seed), history.directory
    first_of, kept = {1: 1}, set()  # Each version's import.
    for _ in range(30):
        action, newest = draw.choice("uuucsrkp"), history.newest
        chosen = draw.choice(directory.versions())
        if action == "u":
            first_of[history.update()] = first_of[newest]
        elif action == "c" and directory.newest().parent:
            first_of[history.compact()] = first_of[newest]
        elif action == "s":
            first_of[history.swap()] = newest + 1
        elif action == "r":
            first_of[history.revert(chosen)] = first_of[chosen]
        elif action == "k":
            keep(directory, chosen, first_of[chosen] not in kept)
            kept ^= {first_of[chosen]}
        elif action == "p":
            prune(directory, draw.randint(1, 3))
        heads = {head.line.first: head for head in line_heads(ModelDirectory(history.path))}
        assert heads.keys() == {first_of[version] for version in directory.versions()} >= kept
        for first, head in heads.items():
            members = [version for version in first_of if first_of[version] == first]
            assert head.newest.number == members[-1] or first not in kept
            known = [version for version in first_of if head.line.has(version)]
            assert known == [version for version in members if version <= head.newest.number]


def test_an_update_with_a_base_goes_only_on_top_of_that_line(history):
    history.update()
    history.compact()
    assert publish_update(history.path, history.expect_update(), base=1) == 4
    history.swap()
    for base in (1, 4, 99):
        with pytest.raises(InvalidModel, match=f"line of versions 5, and version {base} is not"):
            publish_update(history.path, random_update(0), base=base)
    assert history.directory.versions() == [1, 2, 3, 4, 5]
    history.revert(4)
    assert publish_update(history.path, history.expect_update(), base=1) == 7
    assert lines_of(history.directory) == {"1-4, 6-7": 7, "5": 5}


def test_a_prune_spares_a_line_only_while_it_is_kept(history):
    history.update()
    keep(history.directory, 1)
    history.swap()
    history.directory.activate(3)
    history.directory.activate(None)
    assert prune(history.directory, 1) == []
    keep(history.directory, 2, False)
    assert prune(history.directory, 1) == [1, 2]


@pytest.mark.parametrize("action", [keep, revert])
def test_a_version_that_is_gone_is_refused(history, action):
    history.swap()
    prune(history.directory, 1)
    for version in (1, 3):
        with pytest.raises(InvalidModel, match=f"version {version}"):
            action(history.directory, version)
    assert history.directory.versions() == [2] and not history.directory.wanted().kept


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("imported", {"1": 1}),
        ("from-bucket", {"1-2": 2}),
        # The release did not record that 4 is a compaction, so it starts a line.
        ("pruned", {"2": 2, "4-5": 5}),
        ("overtaken", {"1-3": 3, "4-5": 5}),
    ],
)
def test_a_released_directory_has_the_lines_that_it_records(name, lines, tmp_path):
    directory = ModelDirectory(shutil.copytree(PINS / name, tmp_path / name))
    assert lines_of(directory) == lines
    newest = directory.newest().version
    line = directory.line_of(directory.newest())
    assert directory.line_of(revert(directory, newest)) == line.with_version(newest + 1)


def test_a_prune_refuses_to_guess_at_a_kept_line_that_it_cannot_read(history):
    history.update()
    keep(history.directory, 1)
    history.swap()
    (history.path / "2/manifest.json").write_text("{")
    with pytest.raises(InvalidModel, match=r"nothing was removed.*2/manifest\.json"):
        prune(ModelDirectory(history.path), 1)
    assert history.directory.versions() == [1, 2, 3]


def test_a_revert_keeps_the_pruned_versions_of_its_line(history):
    history.update()
    history.update()
    history.directory.activate(1)
    history.swap()
    assert prune(history.directory, 1) == [2, 3]
    history.revert(1)
    history.directory.activate(None)
    assert publish_update(history.path, history.expect_update(), base=2) == 6


def test_stray_entries_of_a_root_hide_no_model(history):
    root = Root(history.path.parent)
    (history.path.parent / "loop").symlink_to("loop")
    (history.path / str(2**64)).mkdir()
    shutil.copytree(history.path / "1", history.path.parent / "1")
    root.check()
    assert [root.directory(name).numbers() for name in root.names()] == [[], [1]]
