"""`srun rankguard run` and deploy/slurm/train.sbatch, on a real Slurm with three nodes of two make-believe GPUs."""

import contextlib
import itertools
import json
import os
import pty
import re
import shlex
from pathlib import Path

import pytest
from launching import JOBS, json_lines, results_in, wait_for
from slurm_cluster import NODES, Slurm

pytestmark = pytest.mark.slurm
SCRIPT = Path(__file__).parents[2] / "deploy/slurm/train.sbatch"
JOB = JOBS / "scheduled.py"
COLD = "--no_preload"  # the template would spend seconds on importing torch
SAY_PLACE = ["sh", "-c", "echo place: $(hostname) $RANK/$WORLD_SIZE $TORCHELASTIC_RUN_ID"]


@pytest.fixture
def slurm(tmp_path_factory, tmp_path, monkeypatch):
    """A new cluster for each test: once a job has lost a node, Slurm 22.05 may leave later ones pending."""
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(Slurm(tmp_path_factory.mktemp("slurm"))) as cluster:
        cluster.boot()
        yield cluster
    print(*(path.read_text()[-8000:] for path in tmp_path.glob("slurm-*.out")))  # shown if the test fails


class Batch:
    """A job of the batch script, as the docs submit it."""

    def __init__(self, slurm, *arguments, faults=(), **variables):
        self._slurm, self.folder = slurm, Path.cwd()
        variables |= {"TEST_OUT": str(self.folder), "TEST_FAULTS": json.dumps(faults)}
        self.id = slurm.ask("sbatch", "--parsable", "--gpus-per-node=2", SCRIPT, *arguments, **variables).strip()
        assert self.id.isdigit()
        self.logs = self.folder / "runs" / self.id / "logs"

    def events(self, name):
        return [event for event in json_lines(self.logs / "events.jsonl") if event["event"] == name]

    def await_training(self):
        wait_for(lambda: (self.folder / "training").exists() and self.events("spare_joined"))

    def hurry(self):
        (self.folder / "go").touch()

    def outcome(self):
        def settled():
            job = self._slurm.job(self.id)
            over = job["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")
            held = job["JobState"] == "PENDING" and job["Priority"] == "0"
            return (over or held) and ("HELD" if held else job["JobState"], job["ExitCode"], int(job["Restarts"]))

        return wait_for(settled)

    def results(self):
        return results_in(self.folder, "scheduled")


def places(output):
    return sorted(re.findall(r"place: (.*?)\r?$", output, re.MULTILINE))


def test_the_command_needs_no_flags(slurm):
    said = slurm.ask("srun", "--nodes=2", "--gpus-per-node=2", "rankguard", "run", *SAY_PLACE)
    run_id = re.search(r"slurm-\d+\.0", said)[0]
    assert places(said) == [f"{NODES[rank // 2]} {rank}/4 {run_id}" for rank in range(4)]


@pytest.mark.parametrize("line", ["salloc", "sbatch"])
def test_the_manuals_lines_get_all_cpus_and_all_memory_of_their_nodes(slurm, line):
    typed = re.search(rf"^{line} .*", (SCRIPT.parents[2] / "docs/slurm.md").read_text(), re.MULTILINE)[0]
    options = itertools.takewhile(lambda word: word.startswith("--"), typed.split()[1:])
    command = ["srun", "rankguard", "run"] if line == "salloc" else ["--wait", SCRIPT]
    look = "echo $SLURM_CPUS_ON_NODE $(scontrol show node $(hostname) | grep -o 'AllocMem=[0-9]*') > got-$RANK"
    said = slurm.ask(line, *options, "--nodes=2", "--gpus-per-node=2", *command, "sh", "-c", look, SPARES="0")
    assert [path.read_text() for path in Path.cwd().glob("got-*")] == ["4 AllocMem=2000\n"] * 4, said


def test_two_jobs_share_their_nodes(slurm, tmp_path):
    meet = "touch here-$SLURM_JOB_ID-$RANK; until [ $(ls here-* | wc -l) = 4 ]; do sleep 0.05; done"
    jobs = [slurm.start("srun", "--nodelist=node[08-09]", "rankguard", "run", "sh", "-c", meet) for _ in range(2)]
    for job in jobs:
        assert "job ended with exit code 0" in job.communicate()[0] and job.returncode == 0


def test_several_tasks_on_a_node_are_refused(slurm):
    job = slurm.start("srun", "--nodes=2", "--ntasks-per-node=2", "rankguard", "run", *SAY_PLACE)
    assert "give srun --ntasks-per-node=1" in job.communicate()[0] and not list(Path.cwd().iterdir())


def test_a_batch_script_without_srun_keeps_to_its_node_though_it_was_submitted_from_a_step(slurm):
    submit = ["sbatch", "--wait", "--nodes=2", "--wrap", shlex.join(["rankguard", "run", *SAY_PLACE])]
    slurm.ask(
        "srun", "--nodes=1", "--ntasks=2", "--wait=0", "sh", "-c", f"[ $SLURM_PROCID = 1 ] || {shlex.join(submit)}"
    )
    (output,) = Path.cwd().glob("slurm-*.out")
    assert [place.split()[1] for place in places(output.read_text())] == ["0/1"]
    assert "Slurm gave this job 2 nodes, but only this one is used" in output.read_text()


def test_a_command_in_an_interactive_shell_keeps_to_its_node(slurm):
    typed = f"[ $SLURM_PROCID = 1 ] || {shlex.join(['rankguard', 'run', *SAY_PLACE])}; true"
    ours, theirs = pty.openpty()
    shell = slurm.start(
        "srun", "--nodes=2", "--wait=0", "--pty", "sh", "-c", typed, popen={"stdin": theirs, "stdout": theirs}
    )
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while more := terminal.read(4096):
            shown += more
    assert shell.wait() == 0 and [place.split()[1] for place in places(shown.decode())] == ["0/1"]


def test_a_job_saves_on_the_warning_and_resumes_to_the_same_bits_after_its_requeue(slurm, without_taking_rank):
    job = Batch(slurm, JOB)
    job.await_training()
    slurm.ask("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")  # so Slurm itself sends the warning
    wait_for(lambda: job.events("job_ended"))
    slurm.ask("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    job.hurry()
    assert job.outcome() == ("COMPLETED", "0:0", 1)
    assert job.results() == without_taking_rank
    assert {event["by"] for event in job.events("requested")} == {"SIGUSR1"} and not job.events("fault")
    assert job.events("resumed")[0]["step"] == job.events("checkpoint_saved")[0]["step"] >= 5


def test_the_spare_takes_over_from_a_node_that_dies(slurm, without_taking_rank):
    job = Batch(slurm, COLD, "--snapshot_every=1", JOB)
    job.await_training()
    victim = next(event["host"] for event in job.events("host_joined") if event["host"] != NODES[0])
    slurm.crash(victim)
    slurm.ask("scontrol", "update", f"NodeName={victim}", "State=DOWN", "Reason=dead")  # as after SlurmdTimeout
    job.hurry()
    assert job.outcome() == ("COMPLETED", "0:0", 0)
    assert job.results() == without_taking_rank
    assert [(event["kind"], event["host"]) for event in job.events("fault")] == [("host", victim)]
    assert job.events("host_joined")[-1]["host"] == job.events("spare_joined")[0]["host"]


@pytest.mark.parametrize("unfit", NODES[:2])
def test_the_spare_stands_in_for_a_node_that_fails_its_health_check(slurm, without_taking_rank, unfit):
    job = Batch(slurm, COLD, f"--health_check=test $(hostname) != {unfit}", JOB)
    job.hurry()
    assert job.outcome() == ("COMPLETED", "0:0", 0)
    assert job.results() == without_taking_rank
    assert {event["host"] for event in job.events("worker_started")} == set(NODES) - {unfit}


@pytest.mark.parametrize(("first_run", "outcome"), [("touch $RUN_DIR/checkpoints/own", "COMPLETED"), (":", "FAILED")])
def test_a_job_that_cannot_save_on_the_warning_is_requeued_if_it_has_a_checkpoint(slurm, first_run, outcome):
    task = f'[ "$SLURM_RESTART_COUNT" ] || {{ {first_run}; touch training; exec sleep 1000; }}'
    job = Batch(slurm, "sh", "-c", task, RUN_DIR="run")
    wait_for((job.folder / "training").exists)
    slurm.ask("scancel", "--signal=USR1", job.id)
    assert job.outcome()[0] == outcome


def test_a_job_that_loses_its_first_node_is_saved_and_requeued_by_the_others(slurm, without_taking_rank):
    job = Batch(slurm, COLD, "--snapshot_every=1", "--cluster_time_out=10", JOB, SAVE_SECONDS="3")
    job.await_training()
    slurm.crash(NODES[0])
    slurm.ask("scontrol", "update", f"NodeName={NODES[0]}", "State=DOWN", "Reason=dead")
    wait_for(lambda: slurm.job(job.id)["JobState"] == "PENDING")
    job.hurry()
    slurm.start_nodes(idle=False)
    assert job.outcome() == ("COMPLETED", "0:0", 1)
    assert job.results() == without_taking_rank and job.events("resumed")[0]["step"] >= 2


def test_a_cancelled_job_saves_and_is_not_requeued(slurm):
    job = Batch(slurm, COLD, JOB)
    job.await_training()
    slurm.ask("scancel", job.id)
    state, _, restarts = job.outcome()
    assert (state, restarts) == ("CANCELLED", 0)
    assert job.events("job_ended")[0]["exit_code"] == 75 and job.events("checkpoint_saved")[0]["step"] >= 5


def test_a_job_that_an_operator_stops_is_held(slurm):
    job = Batch(slurm, COLD, JOB)
    job.await_training()
    assert "stopped on request" in slurm.ask("rankguard", "stop", job.logs)
    state, _, restarts = job.outcome()
    assert (state, restarts) == ("HELD", 1)


def test_a_job_that_fails_is_not_requeued(slurm):
    job = Batch(slurm, COLD, "--max_restarts=0", JOB, faults=[("user", 3, "top", 2)])
    assert job.outcome() == ("FAILED", "1:0", 0)
