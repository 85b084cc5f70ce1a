"""The manifests under Kubernetes' own API server and controllers. The tests play the scheduler and the kubelets."""

import contextlib
import copy
import json
import sys

import kubernetes_validate
import pytest
import yaml
from control_plane import PORT, ControlPlane
from launching import wait_for
from pods import JOB, MANIFESTS, ROOT

pytestmark = pytest.mark.kubernetes
BASE = ROOT / "deploy/kubernetes"
GPU = ROOT / "deploy/kubernetes-gpu"
INDEX = "batch.kubernetes.io/job-completion-index"
FAILURES = "batch.kubernetes.io/job-index-failure-count"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with contextlib.closing(ControlPlane(tmp_path_factory.mktemp("kubernetes"))) as plane:
        plane.boot()
        yield plane


def name_of(pod):
    return pod["metadata"]["name"]


def run_on(plane, pod, node, address):
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name_of(pod)}, "target": {"name": node}}
    plane.create(binding)
    status = {"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}}
    plane.kubectl("patch", "pod", name_of(pod), "--subresource=status", f"--patch={json.dumps(status)}")


def start_failing_lost_pods(plane):
    """With its own account's rights, and with shorter waits."""
    (account := plane.folder / "account").mkdir()
    name = MANIFESTS["Deployment"]["spec"]["template"]["spec"]["serviceAccountName"]
    (account / "token").write_text(plane.kubectl("create", "token", name).strip())
    (account / "namespace").write_text("default")
    (account / "ca.crt").symlink_to(plane.certificate)
    source = (
        "import pathlib, fail_lost_pods as it; it.OVERDUE_SECONDS = 0; it.POLL_SECONDS = 0.2; it._PAGE = 1; "
        "it.main(pathlib.Path('account'))"
    )
    server = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(PORT)}
    plane.start(sys.executable, "-B", "-c", source, PYTHONPATH=str(BASE), **server)


@pytest.mark.parametrize(
    ("source", "level"),
    [(f"--filename={BASE}", "restricted"), (f"--kustomize={BASE}", "restricted"), (f"--kustomize={GPU}", "privileged")],
)
def test_the_server_takes_the_manifests_at_the_documented_security_level(plane, source, level):
    plane.kubectl("label", "--overwrite", "namespace", "default", f"pod-security.kubernetes.io/warn={level}")
    said = plane.kubectl("apply", source, "--dry-run=server", "--warnings-as-errors")
    assert len(said.splitlines()) == len(MANIFESTS)


def test_the_gpu_variant_keeps_all_that_it_does_not_name(plane):
    (job,) = (m for m in yaml.safe_load_all(plane.kubectl("kustomize", str(GPU))) if m["kind"] == "Job")
    kubernetes_validate.validate(job, "1.31", strict=True)
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["securityContext"]["capabilities"] == {"add": ["SYS_NICE"], "drop": ["ALL"]}
    assert container["args"] == JOB["spec"]["template"]["spec"]["containers"][0]["args"]
    variables = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert variables == {"RANKS": "gpu", "SAVE_SECONDS": "280", "JOB_NAME": None, "RANKGUARD_TOKEN": None}
    assert {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": "32Gi"}} in pod["volumes"]


def test_a_job_with_a_failure_policy_cannot_itself_replace_a_pod_that_is_terminating(plane):
    job = JOB | {"spec": JOB["spec"] | {"podReplacementPolicy": "TerminatingOrFailed"}}
    with pytest.raises(AssertionError, match='podReplacementPolicy: Unsupported value: "TerminatingOrFailed"'):
        plane.create(job, flags=["--dry-run=server"])


def test_the_pod_of_a_dead_node_gets_a_successor_with_its_name_and_no_failure_is_counted(plane):
    job = copy.deepcopy(JOB)
    job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 1
    for toleration in job["spec"]["template"]["spec"]["tolerations"]:
        toleration["tolerationSeconds"] = 1
    nodes = [{"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}} for name in ("dead", "alive")]
    container = {"name": "other", "image": "other"}
    spec = {"nodeName": "dead", "containers": [container], "terminationGracePeriodSeconds": 1}
    other = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "other"}, "spec": spec}
    plane.create(*nodes, other, *(MANIFESTS | {"Job": job}).values())
    plane.kubectl("delete", "pod", "other", "--wait=false")

    def pods(index):
        return plane.get("pods", f"--selector={INDEX}={index}")

    def addresses_of_first():
        endpoints = [endpoint for found in plane.get("endpointslices") for endpoint in found["endpoints"] or ()]
        return [endpoint["addresses"][0] for endpoint in endpoints if endpoint.get("hostname") == "train-0"]

    (lost,), (healthy,) = (wait_for(lambda index=index: pods(index)) for index in range(2))
    run_on(plane, lost, "dead", "10.1.0.1")
    run_on(plane, healthy, "alive", "10.1.0.2")
    plane.kubectl("taint", "node", "dead", "node.kubernetes.io/unreachable:NoExecute")  # as the node controller does
    wait_for(lambda: plane.get("jobs")[0]["status"].get("terminating"))
    assert (list(map(name_of, pods(0))), addresses_of_first()) == ([name_of(lost)], ["10.1.0.1"])

    start_failing_lost_pods(plane)
    (successor,) = wait_for(lambda: [pod for pod in pods(0) if name_of(pod) != name_of(lost)])
    run_on(plane, successor, "alive", "10.1.0.3")
    wait_for(lambda: addresses_of_first() == ["10.1.0.3"])
    assert successor["metadata"]["annotations"][FAILURES] == "0" and not plane.get("jobs")[0]["status"].get("failed")
    phases = {name_of(pod): pod["status"]["phase"] for pod in plane.get("pods")}
    assert (phases[name_of(healthy)], phases["other"]) == ("Running", "Pending")
