"""A job with no framework, for drills: `drilled.py STEPS [FLAW]`."""

import sys

import numpy as np

import rankguard

STEPS = int(sys.argv[1])
FLAW = "".join(sys.argv[2:])


@rankguard.resilient(framework="numpy")
def train(job):
    if FLAW != "unseeded":
        np.random.seed(job.rank)
    state = job.protect(weights=np.ones(64), seen=rankguard.per_rank(0))
    speed = np.zeros(64)
    if FLAW == "ignored":
        job.ignore("speed")
    elif FLAW != "unnamed":
        job.protect(speed=speed)
    for step in job.steps(STEPS):
        noise = np.random.normal(size=64) if step >= 2 else np.ones(64)
        gradient = np.mean(job.gather(state.weights - noise), axis=0)
        state.seen += 1
        if FLAW == "refused":
            job.protect(noise=noise)
        with job.update(gradient.sum()):
            speed[:] = 0.9 * speed + gradient
            state.weights -= 1e-3 * speed
    assert FLAW != "failing", "a mistake at the end"


train()
