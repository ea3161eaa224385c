import re
import subprocess

import pytest
import yaml

from tests.monitoring.support import DEPLOY, tool

pytestmark = pytest.mark.monitoring

FOLDER = DEPLOY / "prometheus"


def test_each_alert_fires_when_it_should_and_says_what_to_do():
    subprocess.run([tool("promtool"), "test", "rules", FOLDER / "alerts.test.yaml"], check=True)
    rules = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]
    tested = re.findall(r'alertname="(\w+)"', (FOLDER / "alerts.test.yaml").read_text())
    assert {rule["alert"] for rule in rules} == set(tested)
    assert all(rule["annotations"]["action"] for rule in rules)


def test_the_prometheus_config_is_valid():
    subprocess.run([tool("promtool"), "check", "config", FOLDER / "prometheus.yaml"], check=True)
