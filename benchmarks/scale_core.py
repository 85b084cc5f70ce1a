"""What each kind of event costs the controller's pure core, as the job grows."""

import argparse
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulation.large.job import EVENTS, play


def measure(event, hosts, size):
    """The core's CPU time, and the traffic."""
    spent = []

    def timed(work):
        began = time.process_time()
        result = work()
        spent.append(time.process_time() - began)
        return result

    traffic = play(event, hosts, size, timed)
    return sum(spent), traffic


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[1024, 4096])
    parser.add_argument("--ranks_a_host", type=int, default=8)
    args = parser.parse_args()
    for event in EVENTS:
        print(event)
        for hosts in args.hosts:
            seconds, traffic = measure(event, hosts, args.ranks_a_host)
            ranks = hosts * args.ranks_a_host
            each = ", ".join(f"{count / hosts:,.1f} {name}" for name, count in traffic.items())
            print(f"  {ranks:7,} ranks {seconds:6.2f} s, {seconds / ranks * 1e6:4.0f} µs a rank; for each host {each}")


if __name__ == "__main__":
    main()
