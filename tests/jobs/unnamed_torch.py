"""A torch job that names only its optimizer's model, or not even that. Its network is built outside the function."""

import copy
import os

import faults
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Sampler, TensorDataset

import rankguard

WIDTH = int(os.environ.get("TEST_WIDTH", "16"))
torch.manual_seed(0)
DATA = TensorDataset(torch.randn(32, 8), torch.randn(32, 1))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.3), nn.Linear(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, 1)
        self.passes = 0

    def forward(self, x):
        self.passes += 1
        return self.head(self.body(x)) * min(1, self.passes / 10)


class CountingSampler(Sampler):
    def __init__(self, rank):
        self.rank = rank
        self.epochs = 0

    def __len__(self):
        return 16

    def __iter__(self):
        self.epochs += 1
        order = torch.randperm(32, generator=torch.Generator().manual_seed(self.epochs))
        return iter(order[self.rank :: 2].tolist())


NET = Net()


@rankguard.resilient
def train(job):
    model = DistributedDataParallel(NET)
    if WIDTH < 100:  # with two buckets, this hook can deadlock on gloo
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if not os.environ.get("TEST_NAMES_NOTHING"):
        job.protect(model=model, optimizer=optimizer)
    reference = copy.deepcopy(NET).eval().requires_grad_(False)
    target = copy.deepcopy(NET).requires_grad_(False)
    averaged = AveragedModel(NET)
    shadow = {name: weight.detach().clone() for name, weight in NET.named_parameters()}
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
    noise = torch.Generator().manual_seed(job.rank)
    temperature = torch.ones(1, requires_grad=True)
    second = torch.optim.SGD([temperature], 0.01, momentum=0.9)
    accumulating = torch.ones(1, requires_grad=True)
    carried = torch.zeros(1)
    best = None
    losses = []
    for step, (x, y) in job.batches(DataLoader(DATA, 4, sampler=CountingSampler(job.rank)), epochs=5):
        faults.at("top", step)
        if step == 10:
            NET.body[2].p = 0.0
        output = model(x + torch.randn(x.shape, generator=noise) / 10) + carried.detach()
        loss = (output * temperature - y).square().mean() + (output - reference(x) - target(x)).square().mean()
        loss = loss + accumulating.sum() * step / 100
        carried = output.mean() / 10
        scaler.scale(loss).backward()
        faults.at("before", step)
        with job.update(loss):
            scaler.step(optimizer)
            scaler.step(second)
            scaler.update()
            faults.at("block", step)
            optimizer.zero_grad()
            second.zero_grad()
            schedule.step()
            if step >= 6:
                averaged.update_parameters(NET)
            for name, weight in NET.named_parameters():
                shadow[name].lerp_(weight.detach(), 0.1)
            for own, theirs in zip(target.parameters(), NET.parameters(), strict=True):
                own.data.mul_(0.9).add_(theirs.data, alpha=0.1)
        losses.append(loss.detach())
        faults.at("tail", step)
        if step % 7 == 3:
            best = copy.deepcopy(NET)
    found = {"model": NET, "optimizer": optimizer, "reference": reference, "target": target, "averaged": averaged}
    found |= {"shadow": shadow, "schedule": schedule, "scaler": scaler, "temperature": temperature, "second": second}
    found |= {"best": best, "best output": best.eval()(DATA[:][0]), "losses": losses, "passes": NET.passes}
    found["accumulated"] = accumulating.grad
    faults.save_result("unnamed", found)


train()
