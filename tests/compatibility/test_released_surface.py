"""Names, arguments, flags and proto fields of the release stay. New optional ones may come."""

import json

import pytest

from tests.compatibility import surface
from tests.compatibility.release import PINS

RELEASED = json.loads((PINS / "surface.json").read_text())


@pytest.mark.parametrize("part", surface.PARTS)
def test_all_that_was_true_of_the_release_is_true_today(part):
    lost = sorted(set(RELEASED[part]) - set(surface.PARTS[part]()))
    assert not lost, "no longer true:\n" + "\n".join(lost)
