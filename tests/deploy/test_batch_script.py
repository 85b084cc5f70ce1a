"""What deploy/slurm/train.sbatch asks of srun, and where it finds the exit code. Short scripts stand in for Slurm."""

import json
import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "deploy/slurm/train.sbatch"
SHARED, OWN = "events.jsonl", "hosts/events.node09-0a1b2c3d.jsonl"
CODE_OF_SRUN = 9


def end(time, code):
    return json.dumps({"time": time, "event": "job_ended", "exit_code": code, "reason": ""})


def run_script(folder, srun, srun_help="", **variables):
    programs = {"srun": f'[ "$1" = --help ] && exec echo "{srun_help}"\n{srun}', "scontrol": 'echo "$@"'}
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    variables |= {"PATH": f"{folder}:{os.defpath}", "RUN_DIR": ".", "SLURM_JOB_ID": "7", "SLURMD_NODENAME": "node08"}
    return subprocess.run(["bash", SCRIPT, "train.py"], cwd=folder, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("srun_help", ["--overcommit", "--oom-kill-step[=0|1]"])
def test_one_process_that_runs_out_of_memory_does_not_end_the_step(tmp_path, srun_help):
    words = run_script(tmp_path, 'echo "$@"', srun_help).stdout.split()
    assert ("--oom-kill-step=0" in words[: words.index("bash")]) == ("oom" in srun_help)


@pytest.mark.parametrize(
    ("variables", "seconds"), [({}, 280), ({"SBATCH_SIGNAL": "USR1@900"}, 880), ({"SAVE_SECONDS": "7"}, 7)]
)
def test_the_time_for_a_save_follows_the_warning(tmp_path, variables, seconds):
    assert f"--shutdown_timeout={seconds}" in run_script(tmp_path, 'echo "$@"', **variables).stdout.split()


@pytest.mark.parametrize("signal", ["USR1", "USR1@20", "B:USR1@300", "USR2@300"])
def test_a_warning_on_which_nothing_could_be_saved_is_refused(tmp_path, signal):
    done = run_script(tmp_path, "echo started", SBATCH_SIGNAL=signal)
    assert (done.returncode, done.stdout) == (2, "") and "must be USR1@SECONDS" in done.stderr


@pytest.mark.parametrize(
    ("earlier", "written", "code"),
    [
        ({}, {SHARED: end(2, 0)}, 0),
        ({}, {OWN: end(2, 75)}, 75),
        ({SHARED: end(1, 75)}, {OWN: end(2, 0)}, 0),
        ({OWN: end(1, 75)}, {SHARED: end(1, 75)}, CODE_OF_SRUN),
        ({SHARED: end(1, 0)}, {}, CODE_OF_SRUN),
    ],
)
def test_the_code_is_that_of_this_launchs_end_in_any_hosts_file(tmp_path, earlier, written, code):
    (logs := tmp_path / "logs").joinpath("hosts").mkdir(parents=True)
    for name, line in earlier.items():
        (logs / name).write_text(line + "\n")
    appends = "".join(f"echo '{line}' >> logs/{name}; " for name, line in written.items())
    done = run_script(tmp_path, f"{appends}exit {CODE_OF_SRUN}")
    assert (done.returncode, done.stdout, done.stderr) == (code, "requeue 7\n" * (code == 75), "")
