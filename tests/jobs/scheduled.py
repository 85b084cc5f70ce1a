"""A job that starts fast. From step 5 on it says `training`, and is slow until the test says `go`."""

import time

import faults
import numpy as np

import rankguard

STEPS = 240
_WAITS_FROM = 5


@rankguard.resilient(framework="numpy")
def train(job):
    np.random.seed(job.rank)
    state = job.protect(weights=np.ones(64), seen=rankguard.per_rank(0.0))
    for step in job.steps(STEPS):
        faults.at("top", step)
        if step >= _WAITS_FROM and not (faults.OUT / "go").exists():
            (faults.OUT / "training").touch()
            time.sleep(0.5)
        noise = np.random.normal(size=64)
        gradient = np.mean(job.gather(state.weights - noise), axis=0)
        state.seen += noise[0]
        with job.update(gradient.sum()):
            state.weights -= 1e-2 * gradient
    return {"weights": state.weights.tobytes(), "seen": state.seen}


faults.save_result("scheduled", train())
