"""A job with no framework, whose tail does what its argument says: `tails.py HABIT`. No copy of its state is cheap."""

import sys
import time

import numpy as np
from faults import OUT, at, save_result, trace

import rankguard

HABIT = sys.argv[1]


def wait_for_the_fault():
    while not (OUT / "injected_0").exists():
        time.sleep(0.005)


@rankguard.resilient(framework="numpy")
def train(job):
    np.random.seed(0 if HABIT == "alike" else job.rank)
    state = job.protect(weights=np.ones(1 << 18), rate=0.1, mine=rankguard.per_rank(0.0))
    for step in job.steps(8):
        at("top", step)
        gradient = np.mean(job.gather(np.random.normal() + state.mine))
        with job.update(gradient):
            at("update", step)
            state.weights -= state.rate * gradient
            if HABIT == "late block" and step == 5:
                state.mine += np.random.random()
        at("tail", step)
        if HABIT == "alike":
            state.rate *= 0.9
            state.mine += np.random.random()
        elif HABIT == "late shared" and step == 5:
            state.rate *= 0.9
            at("changed", step)
            job.gather(0)
            state.rate *= 0.9
        elif HABIT == "late draw" and step == 5:
            np.random.random()
        elif HABIT == "slow" and job.rank == 0:
            if step == 5 and "faulty" in sys.argv:
                wait_for_the_fault()
                time.sleep(1)  # as a large file takes, and longer than a tail that changes nothing is given
            state.mine += 1
        trace("tail", step=step)
    save_result("tails", {"weights": state.weights.tobytes(), "rate": state.rate, "mine": state.mine})


train()
