from pathlib import Path

import yaml

from tests.deploy.programs import ROOT, output_of

CASES = Path(__file__).with_name("alert_cases.yml")
PROMETHEUS = ROOT / "deploy" / "prometheus"


def test_prometheus_accepts_its_configuration():
    assert "1 rule files found" in output_of("promtool", "check", "config", PROMETHEUS / "prometheus.yml")


def test_alerts_fire_when_they_should_and_not_otherwise():
    assert "SUCCESS" in output_of("promtool", "test", "rules", CASES)


def test_every_alert_has_a_case_that_fires_it():
    (group,) = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == {rule["alert"] for rule in group["rules"]}
