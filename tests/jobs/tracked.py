"""The recipe of docs/trackers.md. It traces each point, and its values tell the passes over a step apart."""

import contextlib
import sys

import faults
import torch

import rankguard
from rankguard.trackers import TensorBoardRun, WandbRun

STEPS = 12
WITH_ATTEMPT = "attempt" in sys.argv


def make_trackers():
    return [TensorBoardRun("run"), WandbRun("run", project="test", config={"steps": STEPS})]


outside = None if "inside" in sys.argv else make_trackers()


@rankguard.resilient
def train(job):
    trackers = outside or make_trackers()

    def log(name, value, step):
        value = float(value) + 100 * job.generation
        for tracker in trackers:
            tracker.log({name: torch.tensor(value)}, step)
        faults.trace("logged", name=name, step=step, value=value)

    def validate():
        log("accuracy", job.step, job.step)
        faults.at("work", job.step)

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters())
    job.protect(model=model, optimizer=optimizer)
    job.every(validate, steps=3)
    for step in job.steps(STEPS):
        with job.attempt() if WITH_ATTEMPT else contextlib.nullcontext():
            model(torch.ones(1)).backward()
            log("loss", step, step)
            faults.at("logged", step)
            with job.update():
                optimizer.step()
                optimizer.zero_grad()
    faults.at("end")
    for tracker in trackers:
        tracker.close()


train()
