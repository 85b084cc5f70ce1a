"""What large state costs a step and a rank's peak memory, against torchrun.

Two runs of one job differ by more than the targets. So both jobs are up at once, and take turns of a few steps.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from comparison import against, spread

WORKLOAD = Path(__file__).absolute().with_name("large_state_workload.py")
STATES = {
    "constant": "100 MB of constant buffer and 100 MB of frozen weights",
    "queue": "A queue of 32 MiB that each step writes to",
    "batch norms": "400 batch norms",
    "none": "No buffer",
}
WRAPPERS = {"broadcast": "DDP that broadcasts buffers", "ddp": "DDP that does not", "none": "one rank with no DDP"}
STEP_TARGET = 1.15
MEMORY_TARGET = 1.5


def launchers(ranks):
    rendezvous = ["--rdzv_backend=static", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return {
        "torchrun": ["torch.distributed.run", f"--nproc_per_node={ranks}", *rendezvous],
        "rankguard": ["rankguard", "run", f"--worker_num={ranks}"],
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_both(state, wrapper, turns):
    """For each launcher, the seconds of a step in each turn, and the highest peak of a rank's memory."""
    ranks = 1 if wrapper == "none" else 2
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        console = stack.enter_context((folder / "console.txt").open("wb"))
        commands = launchers(ranks)
        for side in commands:
            for rank in range(ranks):
                os.mkfifo(folder / f"{side} {rank}")
                stack.callback(os.close, os.open(folder / f"{side} {rank}", os.O_RDWR))  # or a first turn may be lost
        jobs = []
        for side, words in commands.items():
            command = [sys.executable, "-m", *words, WORKLOAD, side, state, wrapper, str(turns)]
            job = subprocess.Popen(command, cwd=folder, env=environment, stdout=console, stderr=console)
            jobs.append(stack.enter_context(job))
            stack.callback(job.terminate)
        while set(codes := [job.poll() for job in jobs]) != {0}:
            if any(codes):
                raise RuntimeError(f"a job failed:\n{(folder / 'console.txt').read_text()[-3000:]}")
            time.sleep(0.2)
        reports = {side: [json.loads(path.read_text()) for path in folder.glob(f"{side} *.json")] for side in commands}
    return {side: (found[0]["seconds"], max(report["peak"] for report in found)) for side, found in reports.items()}


def compare(state, wrapper, turns):
    results = run_both(state, wrapper, turns)
    print(f"{STATES[state]}; {WRAPPERS[wrapper]}")
    for side, (seconds, peak) in results.items():
        print(
            f"  {side:10} {spread(seconds, 1000)} ms, mean {1000 * statistics.mean(seconds):.1f}; {peak / 1e6:.0f} MB"
        )
    base_seconds, base_peak = results["torchrun"]
    seconds, peak = results["rankguard"]
    ratios = {
        "median step": (statistics.median(seconds) / statistics.median(base_seconds), STEP_TARGET),
        "mean step": (statistics.mean(seconds) / statistics.mean(base_seconds), STEP_TARGET),
        "peak memory": (peak / base_peak, MEMORY_TARGET),
    }
    for name, (ratio, target) in ratios.items():
        print(f"  {name}: {against(ratio, target) if state == 'constant' else f'{ratio:.3f}'}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    parser.add_argument("--wrappers", nargs="+", choices=WRAPPERS, default=list(WRAPPERS))
    args = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores; medians and ranges of {args.turns} turns")
    for chosen in args.states:
        for wrapped in args.wrappers:
            compare(chosen, wrapped, args.turns)
