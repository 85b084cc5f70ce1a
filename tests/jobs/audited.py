"""A small job with no framework, in which `audited.py HABIT` changes protected state in one of several ways."""

import sys

import faults
import numpy as np

import rankguard

HABIT = sys.argv[1]
STEPS = 14


class Optimizer:
    def __init__(self):
        self.rate = 0.1
        self.speed = np.zeros(64)

    def state_dict(self):
        return {"rate": self.rate, "speed": self.speed}

    def load_state_dict(self, state):
        self.rate = state["rate"]
        self.speed = state["speed"]


@rankguard.resilient(framework="numpy")
def train(job):
    optimizer = Optimizer()
    everyone = list(range(job.world_size))
    state = job.protect(
        weights=np.ones(64),
        optimizer=rankguard.per_group(optimizer, everyone),
        mask=np.ones(64),
        table=np.arange(64.0),
        best=np.ones(64),
        losses=np.zeros(STEPS),
    )
    for step in job.steps(STEPS):
        faults.at("top", step)
        if HABIT == "set":
            optimizer.rate = 0.1 / (1 + step)
            state.mask[:] = np.arange(64) > step
        elif HABIT == "decay":
            optimizer.rate *= 0.9
        own = state.mask * state.weights - np.random.default_rng([job.rank, step]).normal(size=64)
        gradient = np.mean(job.gather(own), axis=0)
        with job.update(gradient.sum()):
            optimizer.speed[:] = 0.9 * optimizer.speed + (own if HABIT == "local" and step > 8 else gradient)
            state.weights -= optimizer.rate * optimizer.speed
            if HABIT == "records" and step == 9:
                state.losses[step] = own.sum()
                state.best[:] = state.best if job.rank else state.weights
            if HABIT == "one rank" and step == 9 and not job.rank:
                optimizer.speed[:] = 0
            if HABIT == "own rate" and step == 9:
                optimizer.rate *= 1 + job.rank
            if (kind := faults.due("flip", step)) == "rate":
                optimizer.rate = (np.float64(optimizer.rate).view(np.int64) ^ 1 << 50).view(np.float64).item()
            elif kind:
                array = {"weights": state.weights, "speed": optimizer.speed, "table": state.table}[kind]
                array.view(np.int64)[40] ^= 1 << 40
        faults.at("tail", step)
        if HABIT == "break" and step == 11:
            state.weights[:] = state.weights * job.rank
            break
    return {"weights": state.weights.tolist(), "speed": optimizer.speed.tolist(), "table": state.table.tolist()}


faults.save_result("audited", train())
