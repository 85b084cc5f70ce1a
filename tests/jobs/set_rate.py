"""A torch job that sets its learning rate, and more, from the step: `set_rate.py STEPS`."""

import sys

import faults
import torch

import rankguard


@rankguard.resilient
def train(job):
    torch.manual_seed(job.rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.Adam(model.parameters())
    faults.weights_to_corrupt[:] = model.parameters()
    state = job.protect(model=model, optimizer=optimizer, scale=torch.ones(8))
    for step in job.steps(int(sys.argv[1])):
        faults.at("top", step)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 / (1 + step)
        state.scale.fill_(1 + step / 10)
        loss = (model(torch.randn(4, 8)) * state.scale).square().mean()
        loss.backward()
        with job.update(loss):
            optimizer.step()
            optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


faults.save_result("set_rate", train())
