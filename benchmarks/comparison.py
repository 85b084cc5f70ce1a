"""Measures one thing under a peer and under rankguard, in alternation, and prints the ratio."""

import statistics
import tempfile
from pathlib import Path


def spread(values, scale=1, digits=1):
    """The median and the range."""
    low, median, high = (scale * pick(values) for pick in (min, statistics.median, max))
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def against(value, target, at_most=True):
    met = value <= target if at_most else value >= target
    return f"{value:.3f}; target: at {'most' if at_most else 'least'} {target:.3g}, {'met' if met else 'MISSED'}"


def alternate(title, measure, rounds, target=None, peer="torchrun"):
    """`measure` takes the launcher's name and an empty folder, and returns seconds."""
    seconds = {peer: [], "rankguard": []}
    for round_ in range(rounds):
        for launcher in sorted(seconds, reverse=bool(round_ % 2)):
            with tempfile.TemporaryDirectory() as folder:
                seconds[launcher].append(measure(launcher, Path(folder)))
    print(title)
    for launcher, values in seconds.items():
        print(f"  {launcher:10} {spread(values, 1000)} ms")
    ratio = statistics.median(seconds["rankguard"]) / statistics.median(seconds[peer])
    print(f"  ratio      {against(ratio, target) if target else f'{ratio:.3f}'}", flush=True)
