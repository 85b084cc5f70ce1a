"""deploy/kubernetes: the schemas, how the manifests fit together, and their own command as several agents."""

import contextlib
import json
import re
import runpy
import signal
from datetime import datetime

import kubernetes_validate
import psutil
import pytest
import yaml
from launching import JOBS, wait_for
from pods import (
    CONTAINER,
    JOB,
    MANIFESTS,
    POD,
    ROOT,
    Pods,
    PodsInNamespaces,
    action_on,
    command_of,
    name_of,
)

from rankguard.launcher.agent.shutdown import CONTROLLER_SECONDS
from rankguard.launcher.config.resolve import resolve
from rankguard.launcher.config.sources import command_line
from rankguard.proto.constants import RESUMABLE

long, hosts = pytest.mark.long, pytest.mark.hosts
BASE = ROOT / "deploy/kubernetes"
DOCKERFILE = (BASE / "Dockerfile").read_text()
GPU_PATCH = yaml.safe_load((ROOT / "deploy/kubernetes-gpu/job.yaml").read_text())
GPU_POD = GPU_PATCH["spec"]["template"]["spec"]
LOST_PODS = runpy.run_path(str(BASE / "fail_lost_pods.py"))
OF_LOST_PODS = ("Deployment", "ServiceAccount", "Role", "RoleBinding")
SILENT_NODE_SECONDS = 50  # until the node controller taints it
LONGEST_BACK_OFF_SECONDS = 600


@pytest.fixture
def pods(request, tmp_path):
    with contextlib.closing(getattr(request, "param", Pods)(tmp_path)) as pods:
        pods.plan(JOBS / "scheduled.py", flags=["--no_preload"])
        yield pods


def launcher_of(pod):
    process = psutil.Process(pod.process.pid)
    return process.children()[0] if process.name() == "unshare" else process


@pytest.mark.parametrize("version", ["1.31", pytest.param(kubernetes_validate.latest_version(), marks=long)])
def test_the_manifests_follow_the_schemas(version):
    assert set(MANIFESTS) == {"Job", "Service", "NetworkPolicy", "PersistentVolumeClaim", *OF_LOST_PODS}
    listed = yaml.safe_load((BASE / "Kustomization").read_text())["resources"]
    assert listed == sorted(path.name for path in BASE.glob("*.yaml"))
    for manifest in MANIFESTS.values():
        assert kubernetes_validate.validate(manifest, version, strict=True) == version.removesuffix(".0")
    misspelt = JOB | {"spec": JOB["spec"] | {"backoffLimitByIndex": 3}}
    with pytest.raises(kubernetes_validate.ValidationError, match="backoffLimitByIndex"):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_the_manifests_fit_each_other_and_the_command(monkeypatch):
    monkeypatch.chdir(ROOT)
    options, spec, service = resolve(command_line.parse(command_of(1)[2:]), {}), JOB["spec"], MANIFESTS["Service"]
    assert options.layout.nodes == spec["completions"] == spec["parallelism"] and options.layout.node == 1
    assert options.rendezvous.host == name_of(0) and POD["subdomain"] == service["metadata"]["name"]
    assert options.rendezvous.controller_port == service["spec"]["ports"][0]["port"]
    assert options.shutdown.seconds < POD["terminationGracePeriodSeconds"]
    policy = MANIFESTS["NetworkPolicy"]["spec"]
    selectors = [policy["podSelector"]["matchLabels"], policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"]]
    labels = spec["template"]["metadata"]["labels"]
    assert [service["spec"]["selector"], *selectors] == [{"app": labels["app"]}] * 3
    assert LOST_PODS["LABEL"] in map("=".join, labels.items())
    assert [action_on(code) for code in (RESUMABLE, 1, 137)] == ["Ignore", "Count", "Count"]
    assert spec["podFailurePolicy"]["rules"][0]["onExitCodes"]["containerName"] == CONTAINER["name"]
    volumes = {volume["name"]: volume for volume in POD["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in CONTAINER["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    claim = mounted[f"/{options.protection.named_folder.parts[1]}"]["persistentVolumeClaim"]["claimName"]
    assert claim == MANIFESTS["PersistentVolumeClaim"]["metadata"]["name"]


@pytest.mark.parametrize("pod", [POD, GPU_POD], ids=["cpu", "gpu"])
def test_a_save_ends_within_the_grace_and_a_dead_nodes_pod_is_replaced_while_the_others_wait(pod):
    flags = dict(word.split("=") for word in CONTAINER["args"] if "=" in word)
    variables = {entry["name"]: entry.get("value") for entry in pod["containers"][0]["env"]}
    grace = pod["terminationGracePeriodSeconds"]
    assert flags["--shutdown_timeout"] == "$(SAVE_SECONDS)"
    assert int(variables["SAVE_SECONDS"]) + CONTROLLER_SECONDS < grace
    tolerated = {toleration["key"]: toleration["tolerationSeconds"] for toleration in POD["tolerations"]}
    evicted = SILENT_NODE_SECONDS + tolerated["node.kubernetes.io/unreachable"]
    failed = evicted + grace + LOST_PODS["OVERDUE_SECONDS"] + LOST_PODS["POLL_SECONDS"]
    assert failed + LONGEST_BACK_OFF_SECONDS < int(flags["--cluster_time_out"])


def test_the_gpu_variant_follows_the_schema_and_lets_nccl_make_its_numa_calls():
    kubernetes_validate.validate(GPU_PATCH, "1.31", strict=True)
    (container,) = GPU_POD["containers"]
    assert container["name"] == CONTAINER["name"]
    assert container["securityContext"]["capabilities"]["add"] == ["SYS_NICE"]
    assert container["resources"]["requests"]["memory"] == container["resources"]["limits"]["memory"]


@pytest.mark.parametrize(
    ("grace_ends", "phase", "is_lost"),
    [
        (None, "Running", False),
        ("12:01:00", "Running", False),
        ("11:59:45", "Running", False),
        ("11:59:00", "Running", True),
        ("11:59:00", "Pending", True),
        ("11:59:00", "Succeeded", False),
        ("11:59:00", "Failed", False),
    ],
)
def test_a_pod_is_lost_only_well_after_its_grace(grace_ends, phase, is_lost):
    pod = {"metadata": {"deletionTimestamp": f"2030-01-01T{grace_ends}Z"} if grace_ends else {}}
    now = datetime.fromisoformat("2030-01-01T12:00:00Z")
    assert LOST_PODS["is_lost"](pod | {"status": {"phase": phase}}, now) == is_lost


def test_the_image_has_what_the_pod_needs():
    copied = [source for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE) for source in line.split()]
    assert all((ROOT / source).exists() for source in copied) and CONTAINER["args"][-1].split("/")[0] in copied
    assert f"\nUSER {POD['securityContext']['runAsUser']}\n" in DOCKERFILE
    assert re.search(r"torch==\S+", DOCKERFILE)[0] in (ROOT / "Makefile").read_text()


@long
def test_the_example_trains_as_it_is_given(pods):
    pods.plan(CONTAINER["args"][-1], "--steps=8")
    assert [pod.wait().code for pod in pods.start_pods()] == [0, 0]
    assert [event["step"] for event in pods.events("checkpoint_saved")] == [8]


@pytest.mark.parametrize("pods", [Pods, pytest.param(PodsInNamespaces, marks=hosts)], indirect=True)
def test_after_an_eviction_all_pods_exit_75_and_new_ones_resume(pods, without_taking_rank):
    old = pods.start_pods()
    wait_for((pods.folder / "training").exists)
    launcher_of(old[1]).send_signal(signal.SIGTERM)
    assert [(pod.wait().code, action_on(pod.code)) for pod in old] == [(75, "Ignore")] * 2
    pods.release()
    assert pods.results(*pods.start_pods(), name="scheduled") == without_taking_rank
    assert pods.events("resumed")[0]["step"] == pods.events("checkpoint_saved")[0]["step"] >= 5


@pytest.mark.parametrize(
    ("pods", "lost"),
    [
        pytest.param(Pods, 1, marks=long),
        pytest.param(Pods, 0, marks=long),
        pytest.param(PodsInNamespaces, 0, marks=hosts),
    ],
    indirect=["pods"],
)
def test_a_killed_pod_is_replaced_while_the_other_waits(pods, lost, without_taking_rank):
    pods.flags.append("--snapshot_every=1")
    old = pods.start_pods()
    wait_for((pods.folder / "training").exists)
    pods.kill(old[lost])
    pods.release()
    assert pods.results(old[1 - lost], pods.start_pod(lost), name="scheduled") == without_taking_rank
    assert [(event["kind"], event["rank"]) for event in pods.events("fault")] == [("host", 2 * lost)]
    assert pods.events("recovered")[0]["step"] >= 3
    assert [event["rank"] // 2 for event in pods.events("worker_started")].count(1 - lost) == 2


@hosts
@pytest.mark.parametrize("pods", [PodsInNamespaces], indirect=True)
def test_a_first_pod_that_comes_back_after_its_successor_neither_saves_nor_ends_the_job(pods):
    held = [("hold", 2, "top", 9), ("sleep", 0, "top", 5)]
    pods.plan(JOBS / "numpy_job.py", flags=["--snapshot_every=1"], TEST_FAULTS=json.dumps(held))
    old, other = pods.start_pods()
    pods.wait_for_fault(1)
    pods.cut(old)
    new = pods.start_pod(0)
    pods.wait_for_fault(0)
    launcher_of(old).send_signal(signal.SIGTERM)
    assert old.wait().code == RESUMABLE and pods.events("job_ended") == []
    pods.release()
    assert (other.wait().code, new.wait().code) == (0, 0)
    assert [event["exit_code"] for event in pods.events("job_ended")] == [0]
    assert [event["step"] for event in pods.events("checkpoint_saved")] == [12]
