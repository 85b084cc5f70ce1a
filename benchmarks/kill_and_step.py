"""The two figures of a recovery benchmark, from the times that its workload logs."""

import argparse
import json
import os
from functools import partial

from comparison import alternate

RANKS = 4
KILL_AT = 29
WARM_UP_STEPS = 20


def finish_times(folder):
    """When the last rank finished each step, the last time that it ran."""
    ranks = [dict(map(json.loads, path.read_text().splitlines())) for path in folder.glob("steps_*.jsonl")]
    return {step: max(times[step] for times in ranks) for step in ranks[0]}


def kill_seconds(run, launcher, folder):
    run(launcher, folder, f"--steps={KILL_AT + 5}", f"--kill_at={KILL_AT}")
    return finish_times(folder)[KILL_AT] - float((folder / "killed").read_text())


def step_seconds(run, steps, launcher, folder):
    run(launcher, folder, f"--steps={WARM_UP_STEPS + steps + 1}")
    finished = finish_times(folder)
    return (finished[WARM_UP_STEPS + steps] - finished[WARM_UP_STEPS]) / steps


def main(description, run, peer, step_target):
    """`run` takes the launcher's name, an empty folder and the workload's arguments."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=7, help="runs of each launcher for each figure")
    parser.add_argument("--steps", type=int, default=400, help="steps timed in a run with no fault")
    parser.add_argument("--only", choices=["kill", "step"])
    args = parser.parse_args()
    print(f"{RANKS} ranks on {len(os.sched_getaffinity(0))} cores; medians and ranges of {args.rounds} runs each")
    if args.only != "step":
        title = "From SIGKILL until every rank has finished the struck step"
        alternate(title, partial(kill_seconds, run), args.rounds, 0.1, peer)
    if args.only != "kill":
        alternate("A step with no fault", partial(step_seconds, run, args.steps), args.rounds, step_target, peer)
