"""Where deploy/slurm/train.sbatch finds the job's exit code. Two-line scripts stand in for srun and scontrol."""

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
    for name, text in {"srun": f"{appends}exit {CODE_OF_SRUN}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "RUN_DIR": ".", "SLURM_JOB_ID": "7", "SLURMD_NODENAME": "node08"}
    done = subprocess.run(["bash", SCRIPT, "train.py"], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (code, "requeue 7\n" * (code == 75), "")
