"""A job that changes its state in every part of a step, and swaps its weights to validate: `anywhere.py [large]`."""

import copy
import sys

import torch
import torch.distributed as dist
from faults import at, save_result
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankguard


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def by_loading(model, weights):
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))


def by_copying(model, weights):
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.data.copy_(weight)


def by_assigning(model, weights):
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.data = weight.clone()


@rankguard.resilient
def train(job):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    average = copy.deepcopy(net).requires_grad_(False)
    model = DistributedDataParallel(net)
    critic = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    critic_optimizer = torch.optim.Adam(critic.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    items = {"model": model, "average": average, "critic": critic, "optimizer": optimizer, "schedule": schedule}
    items["counter"] = Counter()
    state = job.protect(
        **items,
        critic_optimizer=critic_optimizer,
        counts={"begun": 0},
        noise=rankguard.per_rank(0.0),
        ballast=torch.zeros(1 << 19 if "large" in sys.argv else 1),  # so that no copy of all state is cheap
    )
    torch.manual_seed(1 + job.rank)

    def validate(swap, where):
        trained = [parameter.detach().clone() for parameter in net.parameters()]
        swap(net, list(average.parameters()))
        at(where, job.step)
        dist.all_reduce(torch.ones(1))
        swap(net, trained)

    for swap in (by_loading, by_copying, by_assigning):
        job.every(lambda swap=swap: validate(swap, swap.__name__), steps=4)
    for step in job.steps(20):
        if step >= 16:
            validate(by_loading, "head")
        state.counts["begun"] += 1
        state.counter.count += 1
        inputs = torch.randn(3, 4) + state.noise
        critic_optimizer.zero_grad()
        critic(inputs).square().mean().backward()
        critic_optimizer.step()
        at("critic", step)
        loss = (model(inputs) - critic.module(inputs).detach()).square().mean()
        loss.backward()
        with job.update(loss):
            optimizer.step()
            optimizer.zero_grad()
            at("update", step)
            for averaged, parameter in zip(average.parameters(), net.parameters(), strict=True):
                averaged.lerp_(parameter.detach(), 0.1)
        state.noise += torch.rand(()).item()
        at("tail", step)
        if step % 5 == 4:
            validate(by_copying, "swap in tail")
        schedule.step()
        state.noise /= 2
    save_result("anywhere", items | {"counts": state.counts, "noise": state.noise, "draw": torch.rand(1)})


train()
