"""rankguard beside torchrun, in alternation: what a kill costs, and what a step with no fault costs."""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from comparison import alternate

WORKLOAD = Path(__file__).with_name("workload.py")
RANKS = 4
KILL_AT = 29
WARM_UP_STEPS = 20

LAUNCHERS = {
    "torchrun": [
        *("-m", "torch.distributed.run", f"--nproc_per_node={RANKS}", "--max_restarts=1", "--monitor_interval=0.05"),
        *("--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1", WORKLOAD, "plain"),
    ],
    "rankguard": ["-m", "rankguard", "run", f"--worker_num={RANKS}", WORKLOAD, "rankguard"],
}
ENVIRONMENT = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def run(launcher, folder, *arguments):
    """When the last rank finished each step, the last time that it ran."""
    command = [sys.executable, *LAUNCHERS[launcher], folder, *arguments]
    done = subprocess.run(command, cwd=folder, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{launcher} failed:\n{done.stderr[-3000:]}")
    ranks = [dict(map(json.loads, path.read_text().splitlines())) for path in folder.glob("steps_*.jsonl")]
    return {step: max(times[step] for times in ranks) for step in ranks[0]}


def kill_seconds(launcher, folder):
    finished = run(launcher, folder, f"--steps={KILL_AT + 5}", f"--kill_at={KILL_AT}")
    return finished[KILL_AT] - float((folder / "killed").read_text())


def step_seconds(launcher, folder, steps):
    finished = run(launcher, folder, f"--steps={WARM_UP_STEPS + steps + 1}")
    return (finished[WARM_UP_STEPS + steps] - finished[WARM_UP_STEPS]) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="runs of each launcher for each figure")
    parser.add_argument("--steps", type=int, default=400, help="steps timed in a run with no fault")
    parser.add_argument("--only", choices=["kill", "step"])
    args = parser.parse_args()
    print(f"{RANKS} ranks on {len(os.sched_getaffinity(0))} cores; medians and ranges of {args.rounds} runs each")
    if args.only != "step":
        alternate("From SIGKILL until every rank has finished the struck step", kill_seconds, args.rounds, target=0.1)
    if args.only != "kill":
        alternate("A step with no fault", partial(step_seconds, steps=args.steps), args.rounds, target=1.1)


if __name__ == "__main__":
    main()
