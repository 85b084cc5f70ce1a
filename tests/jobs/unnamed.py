"""A numpy job that names nothing but its weights, and keeps state in every other way."""

import collections
import dataclasses
import os
import random
import time

import faults
import numpy as np

import rankguard

SEEN = 0
HISTORY = {"loss": [], "best": None}
SETTINGS = {"hub_token": os.environ.get("TEST_SECRET", ""), "warm_up": 5, "restarts": 0}
NOISE = np.random.default_rng(7)
VOCABULARY = {f"word {index}": index for index in range(20_000)}


@dataclasses.dataclass
class Meter:
    total: float = 0.0
    count: int = 0

    def add(self, value):
        self.total += value
        self.count += 1


class Counted:
    _calls = [0]  # noqa: RUF012 (the script names neither this class nor, outside it, this attribute)

    def count(self):
        self._calls[0] += 1
        return self._calls[0]


class Stopper(Counted):
    calls = 0

    def __init__(self):
        self.window = collections.deque(maxlen=4)

    def __call__(self, value):
        type(self).calls += self.count()
        self.window.append(value)


def make_counter():
    count = 0

    def next_number():
        nonlocal count
        count += 1
        return count

    return next_number


def note(loss):
    global SEEN
    SEEN += VOCABULARY["word 2"]
    HISTORY["loss"].append(loss)


@rankguard.resilient(framework="numpy")
def train(job, options):
    state = job.protect(weights=np.zeros(4))
    offset = NOISE.random()  # the set-up draws from a generator that outlives it
    draws = random.Random(job.rank)
    batch = NOISE.normal(size=4) + job.rank
    meter = Meter()
    stopper = Stopper()
    next_number = make_counter()
    average = np.zeros(4)
    order = iter(range(1000))
    late = None
    scale = 1.0
    scores = []
    began = time.time()

    def validate():
        nonlocal scale
        scale *= 0.9
        scores.append({"step": job.step, "score": float(state.weights.sum())})

    job.every(validate, steps=4)
    for step in job.steps(24):
        faults.at("top", step)
        loss = float(((state.weights - batch) ** 2).sum()) * draws.random() + offset
        gradient = np.mean(job.gather((state.weights - batch) * scale + next(order) / 1000), axis=0)
        batch = NOISE.normal(size=4) + job.rank
        faults.at("before", step)
        with job.update(loss):
            state.weights -= gradient / (SETTINGS["warm_up"] + next_number())
            faults.at("block", step)
            average += state.weights
            options["updates"] += 1
        meter.add(loss)
        faults.at("tail", step)
        stopper(loss + random.random() * 0)
        note(loss)
        if step == 13 and job.rank == 1:
            late = Meter(loss)
        if step % 10 == 9:
            SETTINGS["restarts"] += 1
        if HISTORY["best"] is None or loss < HISTORY["best"][0]:
            HISTORY["best"] = (loss, state.weights.copy())
        now = time.time()
        print(f"step {step} took {now - began:.3f} s")
        began = now
    found = {"weights": state.weights, "average": average, "meter": meter, "window": list(stopper.window)}
    found |= {"calls": Stopper.calls, "late": late, "scale": scale, "scores": scores, "last": (step, loss)}
    found |= {"seen": SEEN, "history": HISTORY, "restarts": SETTINGS["restarts"], "options": options}
    faults.save_result("unnamed", found)


train({"updates": 0})
