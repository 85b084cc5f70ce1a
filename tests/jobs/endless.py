"""A light job to look at, which runs until it is stopped. Rank 1 stalls while the file `hold` or `slow` is there."""

import os
import time
from pathlib import Path

import numpy as np

import rankguard

OUT = Path(os.environ.get("TEST_OUT", "."))


def stall():
    time.sleep(0.1 * (OUT / "slow").exists())
    while (OUT / "hold").exists():
        time.sleep(0.1)


@rankguard.resilient(framework="numpy")
def train(job):
    state = job.protect(weights=np.zeros(4))
    for step in job.steps(10**9):
        time.sleep(0.02)
        if job.rank == 1:
            stall()
        with job.update(1 / (step + 1)):
            state.weights += 1


train()
