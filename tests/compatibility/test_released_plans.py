"""Shards derive their plan themselves, so a released model and options keep their plan for ever."""

import json

import pytest

from tests.compatibility import plans
from tests.compatibility.release import PINS

PLAN_IDS = json.loads((PINS / "plan-ids.json").read_text())


@pytest.mark.parametrize("name", plans.MODELS)
def test_each_plan_id_and_refusal_is_the_releases(name, tmp_path):
    assert plans.plan_ids(plans.model_arguments(name, tmp_path), PLAN_IDS[name]) == PLAN_IDS[name]


def without_new_keys(today, released):
    if isinstance(released, dict):
        return {key: without_new_keys(today[key], value) for key, value in released.items()}
    if isinstance(released, list):
        return [without_new_keys(*pair) for pair in zip(today, released, strict=True)]
    return today


@pytest.mark.parametrize("name", ["dlrm", "traffic", "past_int32"])
def test_a_plan_as_json_keeps_every_field_and_value(name, tmp_path):
    pinned = json.loads((PINS / f"plans/{name}.json").read_text())
    today = plans.plan(plans.model_arguments(name, tmp_path), pinned["options"])
    assert without_new_keys(today, pinned["plan"]) == pinned["plan"]
