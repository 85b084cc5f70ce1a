"""rankguard beside plain multi-process JAX, in alternation: what a kill costs, and what a step with no fault costs.

Both use a compilation cache. When a plain process dies, the others are killed at once and all start again.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

from comparison import alternate

RANKS = 4
KILL_AT = 29
WARM_UP_STEPS = 20
PEER = "plain JAX"
WORKLOAD = Path(__file__).with_name("jax_workload.py")


def run_plainly(command, environment, console):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        command = [*command, f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"]
    ranks = ({"RANK": str(rank), "WORLD_SIZE": str(RANKS)} for rank in range(RANKS))
    processes = [subprocess.Popen(command, env=environment | own, stdout=console, stderr=console) for own in ranks]
    failed = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT).si_status
    if failed:
        for process in processes:
            process.kill()
    exit_codes = [process.wait() for process in processes]
    return any(exit_codes)


def run(launcher, folder, *arguments):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "OMP_NUM_THREADS": "1",
    }
    with (folder / "console.txt").open("wb") as console:
        if launcher == "rankguard":
            command = [sys.executable, "-m", "rankguard", "run", f"--worker_num={RANKS}", WORKLOAD, folder, *arguments]
            failed = subprocess.run(command, cwd=folder, env=environment, stdout=console, stderr=console).returncode
        else:
            command = [sys.executable, WORKLOAD, folder, *arguments]
            failed = run_plainly(command, environment, console)
            if failed:  # the restart after the kill
                failed = run_plainly(command, environment, console)
    if failed:
        sys.exit(f"{launcher} failed:\n{(folder / 'console.txt').read_text()[-3000:]}")


def finish_times(folder):
    """When the last rank finished each step, the last time that it ran."""
    ranks = [dict(map(json.loads, path.read_text().splitlines())) for path in folder.glob("steps_*.jsonl")]
    return {step: max(times[step] for times in ranks) for step in ranks[0]}


def kill_seconds(launcher, folder):
    run(launcher, folder, f"--steps={KILL_AT + 5}", f"--kill_at={KILL_AT}")
    return finish_times(folder)[KILL_AT] - float((folder / "killed").read_text())


def step_seconds(steps, launcher, folder):
    run(launcher, folder, f"--steps={WARM_UP_STEPS + steps + 1}")
    finished = finish_times(folder)
    return (finished[WARM_UP_STEPS + steps] - finished[WARM_UP_STEPS]) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="runs of each launcher for each figure")
    parser.add_argument("--steps", type=int, default=400, help="steps timed in a run with no fault")
    parser.add_argument("--only", choices=["kill", "step"])
    args = parser.parse_args()
    print(f"{RANKS} ranks on {len(os.sched_getaffinity(0))} cores; medians and ranges of {args.rounds} runs each")
    if args.only != "step":
        title = "From SIGKILL until every rank has finished the interrupted step"
        alternate(title, kill_seconds, args.rounds, target=1 / 12, peer=PEER)
    if args.only != "kill":
        alternate("A step with no fault", partial(step_seconds, args.steps), args.rounds, target=1.05, peer=PEER)


if __name__ == "__main__":
    main()
