"""What one fault costs under rankguard and under each peer, in alternation."""

import argparse
import json
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from comparison import against, spread
from contenders import CONTENDERS, FAULT_RANK, FAULT_STEP, HANG_SECONDS, RANKS
from logs import downtimes, steps_of
from running import run

FAULTS = {"kill": "SIGKILL", "raise": "A raised error", "freeze": "SIGSTOP"}
WARM_UP_STEPS = 10
SMALL_WIDTH = 768
OUR_RUNS_A_ROUND = 3  # they are short, and the noisiest


def measure(name, width, step, fault=None):
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        flags = [f"--fault={fault}"] if fault else []
        if step != FAULT_STEP:
            flags += [f"--fault_step={step}", f"--steps={step + 2}"]
        run([*CONTENDERS[name].words, f"--width={width}", *flags], folder)
        times = [time for _, time in steps_of(folder, 0)[min(WARM_UP_STEPS, step // 2) : step]]
        figures = {"step": (times[-1] - times[0]) / (len(times) - 1), "weights": (folder / "weights_0").read_text()}
        if fault:
            seconds = downtimes(folder, RANKS, step)
            figures["downtime"] = max(seconds)
            figures["survivors"] = max(value for rank, value in enumerate(seconds) if rank != FAULT_RANK)
        return figures


def print_ratios(fault, runs, width):
    medians = {name: statistics.median(figures["downtime"] for figures in runs[name]) for name in runs}
    ours = medians.pop("rankguard")
    step = statistics.median(figures["step"] for figures in runs["rankguard"])
    best = min(medians, key=medians.get)
    timeout = HANG_SECONDS if fault == "freeze" else 0
    steps = (ours - timeout) / step
    print(f"  rankguard takes {steps:.1f} steps of {1000 * step:.0f} ms", "beyond the timeout" if timeout else "")
    target = 1.0
    if fault == "kill":
        target = 0.4 if width <= SMALL_WIDTH else 0.85
    print(f"  to the best peer, {best}: {against(ours / medians[best], target)}")
    if fault == "kill" and "torchrun" in medians:
        print(f"  to torchrun: {against(ours / medians['torchrun'], 1 / 30)}")
    if fault == "freeze":
        print(f"  steps beyond the timeout: {against(steps, 5)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--peers", nargs="+", choices=list(CONTENDERS)[1:], default=list(CONTENDERS)[1:])
    parser.add_argument("--width", type=int, default=SMALL_WIDTH, help="of the MLP; 2912 gives 10M parameters")
    parser.add_argument("--fault_step", type=int, default=FAULT_STEP, help="an early one suits a large model")
    parser.add_argument("--json", type=Path, help="a file for the downtimes, which chart.py draws")
    args = parser.parse_args()
    print(f"{RANKS} ranks on {len(os.sched_getaffinity(0))} cores; medians and ranges of {args.rounds} rounds")
    clean_runs = {CONTENDERS[name].clean_run for name in ("rankguard", *args.peers)} - {None}
    clean = {name: measure(name, args.width, args.fault_step)["weights"] for name in clean_runs}
    seconds = {}
    for fault in args.faults:
        runs = defaultdict(list)
        order = list(args.peers)
        for turn in reversed(range(OUR_RUNS_A_ROUND)):
            order.insert(turn * len(args.peers) // OUR_RUNS_A_ROUND, "rankguard")
        for round_ in range(args.rounds):
            for name in reversed(order) if round_ % 2 else order:
                runs[name].append(measure(name, args.width, args.fault_step, fault))
        print(f"{FAULTS[fault]}, until every rank has finished the interrupted step")
        rows = seconds.setdefault(FAULTS[fault], {})
        for name in filter(runs.__contains__, CONTENDERS):
            rows[name] = [figures["downtime"] for figures in runs[name]]
            if clean_run := CONTENDERS[name].clean_run:
                same = sum(figures["weights"] == clean[clean_run] for figures in runs[name])
                remark = f"the bits of a run with no fault in {same} of {len(runs[name])}"
            else:
                survivors = [figures["survivors"] for figures in runs[name]]
                rows[f"{name}: the survivors alone"] = survivors
                remark = f"its survivors go on after {spread(survivors, digits=2)} s"
            print(f"  {name:28} {spread(rows[name], digits=2):>24} s   {remark}", flush=True)
        print_ratios(fault, runs, args.width)
    if args.json:
        args.json.write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()
