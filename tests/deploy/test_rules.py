"""The recording and alert rules, against made-up series."""

import re
from pathlib import Path

import yaml

from tests.deploy.support.tools import CHART, ROOT, call

CASES = sorted(Path(__file__).parent.glob("rules*_test.yaml"))
GROUPS = yaml.safe_load((CHART / "files" / "rules.yaml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}


def test_the_rules_pass_their_unit_tests():
    assert "SUCCESS" in call("promtool", "test", "rules", *CASES)


def test_every_rule_has_a_unit_test():
    cases = [case for file in CASES for case in yaml.safe_load(file.read_text())["tests"]]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == set(ALERTS)
    queries = " ".join(each["expr"] for case in cases for each in case.get("promql_expr_test", ()))
    assert set(re.findall(r"\w+:\w+:\w+", queries)) == {r["record"] for r in RULES if "record" in r}


def test_every_alert_has_an_entry_in_the_runbook():
    runbook = (ROOT / "docs" / "operations" / "runbook.md").read_text()
    assert set(re.findall(r"^## (Shardbag\w+)$", runbook, re.MULTILINE)) == set(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/operations/runbook.md#{name.lower()}"
