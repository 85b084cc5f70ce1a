"""Steps done in equal wall-clock time: rankguard against torchrun with no fault, and with kills against without.

Two runs of one job differ by more than the targets. So the jobs are up at once, and get the machine in turns.
"""

import argparse
import contextlib
import os
import statistics

from comparison import against, spread
from contenders import rankguard, torchrun
from suspended import Job


def overhead(rounds, turns):
    """A second torchrun shows how far two equal jobs differ. Neither saves checkpoints."""
    commands = {"torchrun": torchrun(ranks=2), "rankguard": rankguard(ranks=2), "torchrun again": torchrun(ranks=2)}
    steps = {name: [] for name in commands}
    shares = []
    for _ in range(rounds):
        with contextlib.ExitStack() as stack:
            jobs = {name: Job(words, stack) for name, words in commands.items()}
            rates = [{name: job.turn() for name, job in jobs.items()} for _ in range(turns)]
            for name, seconds in steps.items():
                seconds.append(1 / statistics.mean(rate[name] for rate in rates))
            shares.append(jobs["rankguard"].launcher_share())
    ratios = {name: [ours / base for ours, base in zip(steps[name], steps["torchrun"], strict=True)] for name in steps}
    print("A step with no fault, on 2 ranks")
    for name, seconds in steps.items():
        print(f"  {name:14} {spread(seconds, 1000)} ms; to torchrun {spread(ratios[name], digits=3)}")
    print(f"  ratio: {against(statistics.median(ratios['rankguard']), 1.03)}")
    print(f"  the launcher's share of one core: {against(statistics.median(shares), 0.02)}", flush=True)


def goodput(rounds, turns, period, target):
    ratios = []
    kills = range(period // 2, turns, period)
    for _ in range(rounds):
        with contextlib.ExitStack() as stack:
            clean = Job(rankguard(), stack)
            faulty = Job(rankguard(), stack)
            rates = [(clean.turn(), faulty.turn(kill=turn in kills)) for turn in range(turns)]
            if (len(clean.events("fault")), len(faulty.events("recovered"))) != (0, len(kills)):
                raise RuntimeError(f"other faults than the kills: {clean.events('fault') + faulty.events('fault')}")
            without, with_kills = map(sum, zip(*rates, strict=True))
            ratios.append(with_kills / without)
    print(f"Goodput on 4 ranks, with a kill every {period} s")
    print(
        f"  {against(statistics.median(ratios), target, at_most=False)}; rounds: {spread(ratios, digits=3)}", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--only", choices=["step", "kills"])
    args = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores; medians and ranges of {args.rounds} rounds of {args.turns} turns")
    if args.only != "kills":
        overhead(args.rounds, args.turns)
    if args.only != "step":
        goodput(args.rounds, args.turns, 15, 0.98)
        goodput(args.rounds, args.turns, 2, 0.90)
