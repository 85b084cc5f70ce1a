"""What one fault costs under rankguard and under each peer, in alternation."""

import argparse
import json
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from comparison import against, spread
from contenders import CONTENDERS, HANG_SECONDS, RANKS, STRUCK_RANK, STRUCK_STEP, downtimes, run, steps_of

FAULTS = {"kill": "SIGKILL", "raise": "A raised error", "freeze": "SIGSTOP"}
WARM_UP_STEPS = 10
OUR_RUNS_A_ROUND = 3  # they are short, and the noisiest


def measure(name, *arguments):
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        run([*CONTENDERS[name], *arguments], folder)
        times = [time for _, time in steps_of(folder, 0)[WARM_UP_STEPS:STRUCK_STEP]]
        figures = {"step": (times[-1] - times[0]) / (len(times) - 1), "weights": (folder / "weights_0").read_text()}
        if arguments:
            seconds = downtimes(folder)
            figures["downtime"] = max(seconds)
            figures["survivors"] = max(value for rank, value in enumerate(seconds) if rank != STRUCK_RANK)
        return figures


def judge(fault, runs):
    medians = {name: statistics.median(figures["downtime"] for figures in runs[name]) for name in runs}
    ours, step = medians.pop("rankguard"), statistics.median(figures["step"] for figures in runs["rankguard"])
    best = min(medians, key=medians.get)
    steps = (ours - HANG_SECONDS * (fault == "freeze")) / step
    print(f"  rankguard takes {steps:.1f} steps of {1000 * step:.0f} ms", "beyond the timeout" * (fault == "freeze"))
    print(f"  to the best peer, {best}: {against(ours / medians[best], 1 / 8 if fault == 'kill' else 1)}")
    if fault == "kill" and "torchrun" in medians:
        print(f"  to torchrun: {against(ours / medians['torchrun'], 1 / 30)}")
    if fault == "freeze":
        print(f"  steps beyond the timeout: {against(steps, 5)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--peers", nargs="+", choices=list(CONTENDERS)[1:], default=list(CONTENDERS)[1:])
    parser.add_argument("--json", type=Path, help="a file for the downtimes, which chart.py draws")
    args = parser.parse_args()
    print(f"{RANKS} ranks on {len(os.sched_getaffinity(0))} cores; medians and ranges of {args.rounds} rounds")
    # torchft sums in its own order, so it has its own bits to keep.
    clean = {name: measure(name)["weights"] for name in ("torchrun", "torchft")}
    seconds = {}
    for fault in args.faults:
        runs, order = defaultdict(list), list(args.peers)
        for turn in reversed(range(OUR_RUNS_A_ROUND)):
            order.insert(turn * len(args.peers) // OUR_RUNS_A_ROUND, "rankguard")
        for round_ in range(args.rounds):
            for name in order[:: -1 if round_ % 2 else 1]:
                runs[name].append(measure(name, f"--fault={fault}"))
        print(f"{FAULTS[fault]}, until every rank has finished the struck step")
        seconds[FAULTS[fault]] = {name: [figures["downtime"] for figures in runs[name]] for name in runs}
        for name, values in seconds[FAULTS[fault]].items():
            if "suffice" in name:
                remark = f"its survivors go on after {spread([each['survivors'] for each in runs[name]], digits=2)} s"
            else:
                same = sum(figures["weights"] == clean.get(name, clean["torchrun"]) for figures in runs[name])
                remark = f"the bits of a run with no fault in {same} of {len(values)}"
            print(f"  {name:28} {spread(values, digits=2):>24} s   {remark}", flush=True)
        judge(fault, runs)
    if args.json:
        args.json.write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()
