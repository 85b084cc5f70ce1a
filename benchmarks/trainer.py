"""A step under the trainer, against the same step in a plain protected loop.

Two runs of one job differ by more than the target, so both jobs are up at once and take turns of a few steps.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from comparison import against, spread
from taking_turns import make_pipes

WORKLOADS = {"torch": "trainer_workload.py", "jax": "trainer_jax_workload.py"}
SIDES = ("trainer", "plain loop")
RANKS = 2
TARGET = 1.03


def turns_of_both(backend, turns):
    """For each side, the seconds that a step took in each of rank 0's turns."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_pipes(folder, SIDES, RANKS)
        command = [sys.executable, "-m", "rankguard", "run", f"--worker_num={RANKS}"]
        workload = Path(__file__).with_name(WORKLOADS[backend]).absolute()
        with (folder / "console").open("wb") as console:
            jobs = [
                subprocess.Popen(
                    [*command, f"--log_dir={side}", workload, side, str(turns)],
                    cwd=folder,
                    stdout=console,
                    stderr=console,
                )
                for side in SIDES
            ]
        try:
            if any(job.wait() for job in jobs):
                sys.exit((folder / "console").read_text())
        finally:
            for job in jobs:
                job.terminate()
        return [json.loads((folder / f"{side}.json").read_text()) for side in SIDES]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turns", type=int, default=60)
    parser.add_argument("--only", choices=WORKLOADS)
    args = parser.parse_args()
    for backend in [args.only] if args.only else WORKLOADS:
        rounds = [list(map(statistics.mean, turns_of_both(backend, args.turns))) for _ in range(args.rounds)]
        print(f"{backend}: {RANKS} ranks on {len(os.sched_getaffinity(0))} cores; medians and ranges of {args.rounds}")
        for side, seconds in zip(SIDES, zip(*rounds, strict=True), strict=True):
            print(f"  {side:10} {spread(seconds, 1000)} ms")
        ratios = [ours / theirs for ours, theirs in rounds]
        print(f"  ratio      {against(statistics.median(ratios), TARGET)}; rounds: {spread(ratios, digits=3)}")


if __name__ == "__main__":
    main()
