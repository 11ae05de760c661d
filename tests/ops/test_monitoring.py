"""The alert rules and the Grafana dashboard, on a real Prometheus that scrapes a worker."""

import json
import re
import subprocess
import urllib.request
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml
from pydantic import SecretStr

from harness import LOOPBACK, wait_until
from hybridrec.local.process import Process, find_free_port
from hybridrec.ops.metrics import METRICS

pytestmark = pytest.mark.ops

PROJECT_ROOT = Path(__file__).parents[2]
RULES_PATH = PROJECT_ROOT / "deploy/prometheus/rules.yml"
RULE_TESTS_PATH = Path(__file__).with_name("alerts.yml")


def start_prometheus(deployment, worker_port, api_key):
    """Start Prometheus with the shipped configuration, scraping `worker_port`. Return its port."""
    key_path = deployment.directory / "key"
    key_path.write_text(api_key)
    config = yaml.safe_load((PROJECT_ROOT / "deploy/prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s"}
    config["rule_files"] = [str(RULES_PATH)]
    config["scrape_configs"][0] |= {
        "authorization": {"credentials_file": str(key_path)},
        "static_configs": [{"targets": [f"{LOOPBACK}:{worker_port}"]}],
    }
    config_path = deployment.directory / "prometheus.yml"
    config_path.write_text(yaml.dump(config))

    port = find_free_port()
    command = [
        "prometheus",
        f"--config.file={config_path}",
        f"--storage.tsdb.path={deployment.directory / 'data'}",
        f"--web.listen-address={LOOPBACK}:{port}",
    ]
    log_path = deployment.directory / "prometheus.log"
    deployment.enter_context(Process("Prometheus", command, log_path))
    wait_until(lambda: "Server is ready" in log_path.read_text())
    return port


def query_prometheus(port, expression):
    """Return the series of the PromQL `expression` whose current value is not NaN."""
    query_string = urlencode({"query": expression.replace("$__rate_interval", "1m")})
    with urllib.request.urlopen(f"http://{LOOPBACK}:{port}/api/v1/query?{query_string}") as response:
        results = json.load(response)["data"]["result"]
    return [series for series in results if series["value"][1] != "NaN"]


def test_every_alert_is_tested_has_a_runbook_entry_and_uses_existing_metrics():
    subprocess.run(["promtool", "test", "rules", RULE_TESTS_PATH], check=True)
    metric_names = {metric.name for metric in METRICS}
    for rule in yaml.safe_load(RULES_PATH.read_text())["groups"][0]["rules"]:
        assert rule["alert"] in RULE_TESTS_PATH.read_text()
        assert rule["alert"] in (PROJECT_ROOT / "docs/runbook.md").read_text()
        assert set(re.findall(r"hybridrec_(\w+)", rule["expr"])) <= metric_names


def test_every_grafana_query_returns_data(make_deployment):
    with make_deployment().start_with_model() as deployment:
        worker_port = find_free_port()
        deployment.start_worker(api_key=SecretStr("secret"), http_port=worker_port, roles=("ingest",))
        prometheus_port = start_prometheus(deployment, worker_port, "secret")
        wait_until(partial(query_prometheus, prometheus_port, "hybridrec_events_total"))
        top_item = deployment.get_recommended_items("tea-fan0")[0]
        deployment.produce_records("purchases", [{"user": "tea-fan0", "item": top_item, "colour": "red"}])

        panels = json.loads((PROJECT_ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
        for panel in panels:
            for target in panel["targets"]:
                wait_until(partial(query_prometheus, prometheus_port, target["expr"]))
        for metric in METRICS:
            wait_until(partial(query_prometheus, prometheus_port, f"hybridrec_{metric.name}"))

        exposition = deployment.fetch_body("/metrics")
        assert "tea" not in exposition  # no label holds a user id or an item id
        subprocess.run(["promtool", "check", "metrics"], input=exposition, text=True, check=True)
