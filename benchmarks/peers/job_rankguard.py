"""The workload under rankguard."""

from mlp import build
from workload import args, backward, finished, loss_of

import rankguard


@rankguard.resilient
def train(job):
    model, optimizer = build(args.width)
    job.protect(model=model, optimizer=optimizer)
    for step in job.steps(args.steps):
        with job.attempt():
            with job.update(backward(loss_of(model, step, job.rank), step, job.rank)):
                optimizer.step()
                optimizer.zero_grad()
            finished(step, job.rank, model)


train()
