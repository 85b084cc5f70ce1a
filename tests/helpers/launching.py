"""Runs real jobs for the tests, and reads what they left."""

import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import fake_nccl
import psutil
import pytest

JOBS = Path(__file__).parents[1] / "jobs"
RANKGUARD = [sys.executable, "-m", "rankguard"]
DEADLINE_SECONDS = 240
on_torch_and_jax = pytest.mark.parametrize("adapter", ["torch", pytest.param("jax", marks=pytest.mark.jax)])


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def json_lines(path):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def events_in(folder):
    """With what hosts have so far written only to their own files, but for their starts."""
    events = json_lines(folder / "events.jsonl")
    others = [event for path in sorted(folder.glob("hosts/events.*.jsonl")) for event in json_lines(path)]
    return events + [event for event in others if event not in events and event["event"] != "job_started"]


def environment_for(folder, **variables):
    inherited = {k: v for k, v in os.environ.items() if k not in ("RANKGUARD_MODES", "MS_ENABLE_TFT")}
    inherited["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    inherited["JAX_PLATFORMS"] = "cpu"
    return inherited | {"TEST_OUT": str(folder), "RANKGUARD_TOKEN": "test-token"} | variables


def with_path(*folders):
    """A PYTHONPATH that has these first."""
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def results_in(folder, name):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"result_{name}_[0-9].json"))]


@dataclass
class Run:
    folder: Path
    process: subprocess.Popen
    planned: list

    def wait(self, seconds=DEADLINE_SECONDS):
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job did not end:\n{self.console[-4000:]}") from None
        finally:
            self.stop()
        return self

    def stop(self):
        if self.process.poll() is None:
            self.process.terminate()
            self.process.wait(60)

    @property
    def code(self):
        return self.process.returncode

    @property
    def console(self):
        return (self.folder / "console.txt").read_text(errors="replace")

    @property
    def verdict(self):
        return "\n".join(self.console.splitlines()[-25:])

    def verdict_line(self, label):
        (line,) = [line for line in self.verdict.splitlines() if line.startswith(f"  {label}:")]
        return line.partition(":")[2].strip()

    def log(self, rank):
        return (self.folder / f"logs/worker_{rank}.log").read_text(errors="replace")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def command(self, *words, **variables):
        """Starts `rankguard pause` or the like, in the job's folder."""
        environment = environment_for(self.folder, **variables)
        return subprocess.Popen(
            [*RANKGUARD, *words],
            cwd=self.folder,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def saved_steps(self):
        return [event["step"] for event in self.events("checkpoint_saved")]

    def recoveries(self):
        return [(event["source"], event["step"]) for event in self.events("recovered")]

    def events(self, name=None):
        return [event for event in events_in(self.folder / "logs") if name in (None, event["event"])]

    def traced(self, what):
        return [entry for entry in json_lines(self.folder / "trace.jsonl") if entry["what"] == what]

    def blamed(self):
        return [(event["kind"], event["rank"]) for event in self.events("fault")]

    def started(self):
        """The ranks of all processes, in the order of their start."""
        return [event["rank"] for event in self.events("worker_started")]

    def pids(self):
        return {event["rank"]: event["pid"] for event in self.events("worker_started")}

    def warnings(self):
        """But for those of a slow start, which any job gets on a busy machine."""
        return [event["message"] for event in self.events("warning") if " waiting for rank" not in event["message"]]

    def assert_finished(self):
        assert self.code == 0, self.console[-6000:]
        missed = [fault for index, fault in enumerate(self.planned) if not (self.folder / f"injected_{index}").exists()]
        assert not missed, "these faults never occurred"
        return self


def alive(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, processes))


def start(folder, *arguments, faults=(), launcher=RANKGUARD, popen=None, verb="run", **variables):
    """Each fault is (kind, rank, point, step), for jobs/faults.py. `popen` overrides the launcher's streams."""
    folder.mkdir(exist_ok=True)
    if kind := os.environ.get("TEST_NCCL"):
        variables = fake_nccl.variables(kind) | variables
    with (folder / "console.txt").open("wb") as console:
        process = subprocess.Popen(
            [*launcher, verb, "--log_dir=logs", *map(str, arguments)],
            cwd=folder,
            env=environment_for(folder, TEST_FAULTS=json.dumps(faults), **variables),
            **{"stdin": subprocess.DEVNULL, "stdout": console, "stderr": subprocess.STDOUT} | (popen or {}),
        )
    return Run(folder, process, list(faults))


def plain_jax(folder, ranks, name, **variables):
    """Runs a JAX recipe in processes that no launcher starts."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        command = [sys.executable, JOBS / "jax_plain.py", name, f"127.0.0.1:{probe.getsockname()[1]}", str(ranks)]
    folder.mkdir(exist_ok=True)
    with (folder / f"{name}.txt").open("wb") as console:
        environments = (environment_for(folder, RANK=str(rank), **variables) for rank in range(ranks))
        environments = (environment | {"JAX_ENABLE_COMPILATION_CACHE": "0"} for environment in environments)
        processes = [subprocess.Popen(command, env=env, stdout=console, stderr=console) for env in environments]
    try:
        assert not any(process.wait(DEADLINE_SECONDS) for process in processes), (folder / f"{name}.txt").read_text()
    finally:
        for process in processes:
            process.kill()


def torchrun(folder, ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    command += ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1", *map(str, arguments)]
    environment = environment_for(folder, GLOO_SOCKET_IFNAME="lo")
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert done.returncode == 0, done.stderr[-6000:]
