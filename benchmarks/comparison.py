"""Measures one thing under a peer and under rankguard, in alternation, and prints the ratio."""

import statistics
import tempfile
from pathlib import Path


def alternate(title, measure, rounds, target=None, peer="torchrun"):
    """`measure` takes the launcher's name and an empty folder, and returns seconds."""
    seconds = {peer: [], "rankguard": []}
    for round_ in range(rounds):
        for launcher in sorted(seconds, reverse=bool(round_ % 2)):
            with tempfile.TemporaryDirectory() as folder:
                seconds[launcher].append(measure(launcher, Path(folder)))
    print(title)
    for launcher, values in seconds.items():
        low, median, high = (1000 * pick(values) for pick in (min, statistics.median, max))
        print(f"  {launcher:10} {median:9.1f} ms  ({low:.1f} to {high:.1f})")
    ratio = statistics.median(seconds["rankguard"]) / statistics.median(seconds[peer])
    verdict = f"     target: at most {target}, {'met' if ratio <= target else 'MISSED'}" if target else ""
    print(f"  ratio      {ratio:9.3f}{verdict}", flush=True)
