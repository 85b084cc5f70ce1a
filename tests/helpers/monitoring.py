"""Looks at real jobs, as an operator and as Prometheus would."""

import json
import socket
import urllib.request

from launching import JOBS, wait_for
from prometheus_client.parser import text_string_to_metric_families

ENDLESS_JOB = JOBS / "endless.py"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def fetch(url):
    """Empty while nothing listens."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as answer:
            return answer.read().decode()
    except OSError:
        return ""


def samples_in(text):
    """By name, without our prefix, and by the values of the labels."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {" ".join([s.name.removeprefix("rankguard_"), *s.labels.values()]): s.value for s in samples}


def wait_for_metrics(port, condition):
    return wait_for(lambda: condition(found := samples_in(fetch(f"http://127.0.0.1:{port}/metrics"))) and found)


def status(run, *words, code=0, **variables):
    command = run.command("status", *words, **variables)
    said = command.communicate(timeout=120)[0]
    assert command.returncode == code, said
    return json.loads(said) if "--json" in words else said
