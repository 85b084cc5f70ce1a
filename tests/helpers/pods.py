"""Runs the command and environment of deploy/kubernetes/job.yaml as the kubelet would put them together."""

import re
import subprocess
from pathlib import Path

import yaml
from cluster import Cluster, Namespaces
from launching import Run, environment_for, json_lines

ROOT = Path(__file__).parents[2]
MANIFESTS = {
    manifest["kind"]: manifest
    for path in sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
    for manifest in yaml.safe_load_all(path.read_text())
}
JOB = MANIFESTS["Job"]
POD = JOB["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
_FIELDS = {"metadata.labels['batch.kubernetes.io/job-name']": JOB["metadata"]["name"]}
_SECRETS = {("rankguard-token", "token"): "0123456789abcdef" * 4}  # as long as the docs make it


def name_of(index):
    """In the cluster's DNS."""
    return f"{JOB['metadata']['name']}-{index}.{POD['subdomain']}"


def variables_of(index):
    def value_of(source):
        if secret := source.get("secretKeyRef"):
            return _SECRETS[secret["name"], secret["key"]]
        return _FIELDS[source["fieldRef"]["fieldPath"]]

    given = {entry["name"]: entry.get("value") or value_of(entry["valueFrom"]) for entry in CONTAINER["env"]}
    return given | {"JOB_COMPLETION_INDEX": str(index)}


def command_of(index):
    variables = variables_of(index)
    words = [*CONTAINER["command"], *CONTAINER["args"]]
    return [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in words]


def action_on(exit_code):
    """Of the pod failure policy, for a pod that nobody has disrupted."""
    rules = (rule for rule in JOB["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in rule)
    matching = (r for r in rules if (exit_code in r["onExitCodes"]["values"]) == (r["onExitCodes"]["operator"] == "In"))
    return next((rule["action"] for rule in matching), "Count")


class Pods(Cluster):
    """The volume is a folder, and the first pod's name a loopback address. `plan` may put another task in place."""

    def start_pod(self, index):
        (folder := self.folder / f"pod{len(self._runs)}").mkdir()
        (volume,) = (mount["mountPath"] for mount in CONTAINER["volumeMounts"] if mount["name"] == "data")
        *words, task = (word.replace(f"={volume}/", f"={self.folder}/data/") for word in command_of(index))
        command = self._contain(index, folder.name, [*words, *self.flags, *(self.task or [task])])
        environment = environment_for(self.folder, HOME=str(folder), RANKGUARD_TOKEN="", **self.variables)
        environment |= variables_of(index)
        with (folder / "console.txt").open("wb") as console:
            streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
            self._runs.append(Run(folder, subprocess.Popen(command, cwd=ROOT, env=environment, **streams), []))
        return self._runs[-1]

    def start_pods(self):
        return [self.start_pod(index) for index in range(JOB["spec"]["completions"])]

    def events(self, name):
        events = json_lines(self.folder / "data" / JOB["metadata"]["name"] / "logs/events.jsonl")
        return [event for event in events if event["event"] == name]

    def _contain(self, index, name, command):
        return [str(word).replace(name_of(0), self.address) for word in command]


class PodsInNamespaces(Pods, Namespaces):
    """Each new pod has a new address, to which its name then moves. The launcher is process 1."""

    def __init__(self, folder):
        super().__init__(folder)
        self._records = {}

    def _contain(self, index, name, command):
        command_prefix = self.command_prefix(name)
        self._records[name_of(index)] = f"10.77.0.{len(self._holders)}"
        (names := self.folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in self._records.items()))
        container = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c"]
        return [*command_prefix, *container, 'mount --bind "$0" /etc/hosts && exec "$@"', names, *command]
