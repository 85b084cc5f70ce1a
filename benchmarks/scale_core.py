"""What one kill costs the controller's pure core, as the job grows."""

import argparse
import statistics
import time

from comparison import against, spread
from scale_messages import COMMIT_INDEX, KILLED, KILLED_RANK, answers, hello

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.core import Core

SIZES = 8192, 32768, 131072


def core_alone(ranks, size):
    """The seconds for all messages from a kill to the order to form, and for the last one, which makes the plan."""
    core = Core()
    hosts = ranks // size

    def play(messages, commit_index):
        """Goes on until a group forms."""
        spent = 0.0
        while True:
            orders = []
            for node, message in messages:
                began = time.perf_counter()
                given = core.handle(message, 0.0, f"agent{node}")
                last = time.perf_counter() - began
                spent += last
                orders += [
                    order
                    for order in given
                    if order.WhichOneof("body") not in ("notice", "controller_state", "membership")
                ]
            messages = [
                (node, answer)
                for order in orders
                for node in range(hosts)
                for answer in answers(order, range(node * size, (node + 1) * size), commit_index)
            ]
            if forms := [order.form for order in orders if order.HasField("form")]:
                for node, message in messages:
                    core.handle(message, 0.0, f"agent{node}")
                assert len(forms[0].transfers) == (1 if commit_index else 0)
                return spent, last

    play([(node, hello(node, size, hosts)) for node in range(hosts)], commit_index=0)
    return play([(0, pb.AgentMessage(report=pb.Report(rank=KILLED_RANK, exited=KILLED)))], COMMIT_INDEX)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--ranks_a_host", type=int, default=256)
args = parser.parse_args()
rounds = [[core_alone(ranks, args.ranks_a_host) for ranks in SIZES] for _ in range(args.rounds)]
for ranks, runs in zip(SIZES, zip(*rounds, strict=True), strict=True):
    spent, plans = zip(*runs, strict=True)
    print(f"{ranks:,} ranks")
    for name, seconds in ("the plan", plans), ("all messages", spent):
        print(f"  {name:13} {spread(seconds, digits=2)} s; for each rank {spread(seconds, 1e6 / ranks)} µs")
print(f"the largest plan: {against(statistics.median(plans), 1)}")
