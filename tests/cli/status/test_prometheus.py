"""deploy/prometheus and deploy/grafana, against the real promtool and a real Prometheus."""

import json
import re
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import psutil
import pytest
import yaml
from cluster import controller_of
from launching import wait_for
from monitoring import ENDLESS_JOB, fetch, free_port, wait_for_metrics

pytestmark = pytest.mark.tools
ROOT = Path(__file__).parents[3]
PROMETHEUS = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
(GROUP,) = yaml.safe_load((PROMETHEUS / "rules.yml").read_text())["groups"]
ALERTS = {rule["alert"] for rule in GROUP["rules"] if "alert" in rule}


def promtool(*words, **settings):
    done = subprocess.run(["promtool", *words], capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr


def names_in(text):
    return set(re.findall(r"\brankguard_\w+\b(?!:)", text))


@pytest.fixture
def prometheus(tmp_path):
    """Starts one with our files, but a quicker pace and the given target. Returns what calls its API."""
    servers = []

    def start(target):
        config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
        port = free_port()
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(PROMETHEUS / "rules.yml", tmp_path)
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
        servers.append(subprocess.Popen(["prometheus", *flags], cwd=tmp_path))

        def api(path, **parameters):
            answer = fetch(f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
            return json.loads(answer)["data"] if answer else None

        wait_for(lambda: api("query", query="up"))
        return api

    yield start
    for server in servers:
        server.kill()
        server.wait()


def test_promtool_takes_the_config_and_every_alert_has_a_test_that_passes_and_a_row_in_the_manual():
    promtool("check", "config", "--lint=all", "--lint-fatal", PROMETHEUS / "prometheus.yml")
    promtool("test", "rules", PROMETHEUS / "rules_test.yml")
    cases = yaml.safe_load((PROMETHEUS / "rules_test.yml").read_text())["tests"]
    assert {test["alertname"] for case in cases for test in case["alert_rule_test"] if "exp_alerts" in test} == ALERTS
    assert set(re.findall(r"`(Rankguard\w+)`", (ROOT / "docs/monitoring.md").read_text())) == ALERTS


def test_every_query_has_an_answer_for_a_job_with_faults(start, prometheus):
    target = f"127.0.0.1:{(port := free_port())}"
    api = prometheus(target)
    flags = ["--worker_num=3", "--checkpoint_dir=ckpt", "--checkpoint_every=20", f"--metrics_port={port}"]
    run = start(*flags, "--inject=device:2:5,device:2:10,device:2:15", ENDLESS_JOB)
    (run.folder / "slow").touch()

    def values(query):
        answer = api("query", query=query)
        assert answer, f"Prometheus refuses {query}"
        return [float(series["value"][1]) for series in answer["result"]]

    wait_for_metrics(port, lambda found: found.get("unusual_ranks straggler") and found.get("checkpoint_step"))
    promtool("check", "metrics", input=(scraped := fetch(f"http://{target}/metrics")))
    assert names_in((PROMETHEUS / "rules.yml").read_text()) <= names_in(scraped)
    documented = re.findall(r"`(\w+)[{`]", (ROOT / "docs/monitoring.md").read_text())
    assert set(re.findall(r"# TYPE rankguard_(\w+)", scraped)) <= set(documented)

    wait_for(lambda: values("count_over_time(rankguard_straggler_slowdown_ratio[1m]) > 1"))
    variables = {"$instance": target, "$__rate_interval": "1m", "$__range": "1h"}
    for panel in DASHBOARD["panels"]:
        for query in panel["targets"]:
            found = values(re.sub(r"\$\w+", lambda name: variables[name[0]], query["expr"]))
            assert found and all(value >= 0 for value in found), query["expr"]
    series, label = re.fullmatch(r"label_values\((.*), (.*)\)", DASHBOARD["templating"]["list"][1]["query"]).groups()
    assert api(f"label/{label}/values", **{"match[]": series}) == [target]

    def alerts():
        return {alert["labels"]["alertname"]: alert["state"] for alert in api("alerts")["alerts"]}

    wait_for(lambda: alerts().get("RankguardBadHost") == "firing" and "RankguardStraggler" in alerts())
    assert 0 < values("instance:rankguard_goodput:ratio_rate1h")[0] <= 1

    psutil.Process(run.pids()[0]).kill()
    wait_for(lambda: values('rankguard_faults_total{kind="exit"}') == [1])
    controller_of(run).kill()
    wait_for(lambda: values("rankguard_controller_restarts_total") == [1])
    for counter in re.findall(r"# TYPE (rankguard_\w+) counter", scraped):
        assert not any(values(f"resets({counter}[1h])")), counter

    run.stop()
    wait_for(lambda: "RankguardJobGone" in alerts())
    assert {rule["health"] for rule in api("rules")["groups"][0]["rules"]} == {"ok"}
