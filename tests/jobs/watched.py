"""A light job to look at, which runs until it is stopped. While the file `hold` is there, rank 1 stands in `linger`."""

import os
import time
from pathlib import Path

import numpy as np

import rankguard

OUT = Path(os.environ.get("TEST_OUT", "."))


def linger():
    while (OUT / "hold").exists():
        time.sleep(0.01)


@rankguard.resilient(framework="numpy")
def train(job):
    state = job.protect(weights=np.zeros(4))
    for step in job.steps(10**9):
        time.sleep(0.02)
        if job.rank == 1:
            linger()
        with job.update(1 / (step + 1)):
            state.weights += 1


train()
