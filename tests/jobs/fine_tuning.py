"""A job that works on its optimizer by hand. It unfreezes a layer before the block, in it, after it and between loops.

With TEST_RATE the set-up gives another rate, and with TEST_RATE_ON_LOAD a callback does.
"""

import os

import faults
import torch
from torch import nn

import rankguard

optimizers = []


class Clipping:
    """Wraps an optimizer, and shares its groups."""

    def __init__(self, inner):
        self.inner = inner
        self.param_groups = inner.param_groups

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def step(self):
        for group in self.param_groups:
            nn.utils.clip_grad_norm_(group["params"], group["lr"])
        self.inner.step()


class SetRate(rankguard.Callback):
    def on_load(self, incident):
        if rate := os.environ.get("TEST_RATE_ON_LOAD"):
            optimizers[0].param_groups[0]["lr"] = float(rate)


@rankguard.resilient(callbacks=[SetRate()])
def train(job):
    torch.manual_seed(job.rank)
    layers = nn.Sequential(*(nn.Linear(6, 6) for _ in range(5)))
    model = nn.parallel.DistributedDataParallel(layers, find_unused_parameters=True)
    layers[:4].requires_grad_(False)
    optimizer = Clipping(torch.optim.AdamW(layers[4].parameters()))
    optimizers[:] = [optimizer]
    head = optimizer.param_groups[0]
    job.protect(model=model, optimizer=optimizer)
    head["lr"] = float(os.environ.get("TEST_RATE", "0.5"))

    def unfreeze(index):
        optimizer.inner.add_param_group({"params": layers[index].requires_grad_().parameters(), "lr": 0.01 * index})

    def fit(steps):
        for step in job.steps(steps):
            head["lr"] *= 0.5
            if step == 3:
                unfreeze(3)
            loss = model(torch.randn(4, 6)).square().mean()
            loss.backward()
            faults.at("vote", step)
            with job.update(loss):
                optimizer.step()
                faults.at("update", step)
                model.zero_grad()
                head["weight_decay"] *= 2
                if step == 4:
                    unfreeze(2)
            faults.at("tail", step)
            if step == 5:
                unfreeze(1)
            head["betas"] = (0.9 * head["betas"][0], 0.99)

    fit(7)
    unfreeze(0)
    head["lr"] *= 4
    for _ in range(3):
        fit(1)
    faults.trace("rate", rate=head["lr"])
    return {"model": model, "optimizer": optimizer}


faults.save_result("fine_tuning", train())
