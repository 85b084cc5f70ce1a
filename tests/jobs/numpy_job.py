"""A job with no framework with a fault point at the top of each step. It saves its result."""

import faults
import numpy as np

import rankguard


@rankguard.resilient(framework="numpy")
def train(job):
    np.random.seed(job.rank)
    state = job.protect(weights=np.ones(8))
    for step in job.steps(12):
        faults.at("top", step)
        gradient = np.mean(job.gather(state.weights - np.random.normal(size=8)), axis=0)
        with job.update(gradient.sum()):
            state.weights -= 0.1 * gradient
    return {"weights": state.weights.tolist()}


faults.save_result("numpy_job", train())
