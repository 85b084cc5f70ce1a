"""A job under a torch that we do not know: with another version, or with link errors that have new texts.

TEST_WORDING says where the new text comes from. Every link error is real.
"""

import os
import sys

import faults
import torch
import torch.distributed as dist

import rankguard

WORDING = os.environ.get("TEST_WORDING")
torch.__version__ = type(torch.__version__)(os.environ.get("TEST_VERSION", torch.__version__))


def reworded(call):
    def run(*args, **kwargs):
        try:
            return call(*args, **kwargs)
        except RuntimeError:
            faults.trace("reworded")
        raise RuntimeError("the carrier pigeon did not arrive")  # with no trace of the first

    return run


if WORDING == "collective":
    dist.Work.wait = reworded(dist.Work.wait)


@rankguard.resilient
def train(job):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    job.protect(model=model, optimizer=optimizer)
    for step in job.steps(8):
        inputs = torch.rand(2) + job.rank
        faults.at("top", step)
        if WORDING == "collective":
            dist.all_reduce(inputs)
        if "wrong_shape" in sys.argv and step == 2 and job.rank == 1:
            dist.all_gather([torch.ones(3)] * job.world_size, inputs)
        loss = model(inputs).square().sum()
        (reworded(loss.backward) if WORDING == "backward" else loss.backward)()
        with job.update():
            optimizer.step()
            optimizer.zero_grad()
    faults.save_result("other", {"model": model})


train()
