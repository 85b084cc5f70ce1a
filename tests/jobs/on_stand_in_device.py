"""`on_stand_in_device.py OPTION...` trains on the stand-in for a GPU, and traces what each step has cost there."""

import contextlib
import copy
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "helpers"))

import faults
import torch
import torch.distributed as dist
from stand_in_device import StandInDevice
from torch import nn

import rankguard

OPTIONS = sys.argv[1:]
STEPS = 12
WIDTH = 160
LATE_STEP = 6


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.norms = nn.Sequential(*(nn.BatchNorm1d(WIDTH) for _ in range(53)))  # as many as ResNet-50 has
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, 1))
        self.register_buffer("rotary", torch.rand(256, WIDTH))
        self.register_buffer("mask", torch.ones(2048, WIDTH).tril())

    def forward(self, inputs):
        return self.head(self.norms(self.frozen(inputs + self.rotary[:16] * self.mask[-16:])))


def build(net):
    if "sharded" in OPTIONS:
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(net)
    else:
        model = nn.parallel.DistributedDataParallel(net)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if "zero" in OPTIONS:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return model, ZeroRedundancyOptimizer(trained, torch.optim.AdamW)
    return model, torch.optim.AdamW(trained, lr=torch.tensor(1e-3), fused="sharded" not in OPTIONS)


def average(ema, net):
    """Through `.data`, which moves no version counter."""
    for mean, weight in zip(ema.parameters(), net.parameters(), strict=True):
        mean.data.lerp_(weight.data, 0.1)


def note_counts(step):
    faults.trace("counts", step=step, **vars(device.take_counts()))


def note_work():
    device.note_work()


@rankguard.resilient
def train(job):
    job.ignore("device")
    torch.manual_seed(0)
    net = outside or Net()
    ema = copy.deepcopy(net.head).requires_grad_(False) if "sharded" not in OPTIONS else None
    model, optimizer = build(net)
    scaler = torch.amp.GradScaler("cpu", growth_interval=5, enabled="sharded" not in OPTIONS)
    state = job.protect(model=model, optimizer=optimizer, ema=ema, own=rankguard.per_rank(torch.zeros(3)))
    if "found_scaler" not in OPTIONS:
        job.protect(scaler=scaler)
    torch.manual_seed(1 + job.rank)
    total = torch.zeros(())
    worst = torch.zeros(())
    in_tail = torch.zeros(2)
    losses = []
    for step in job.steps(STEPS):
        with job.attempt() if "block" in OPTIONS else contextlib.nullcontext():
            note_counts(step - 1)
            note_work()
            faults.at("forward", step)
            outputs = model(torch.randn(16, WIDTH))
            loss = outputs.square().mean()
            scaler.scale(loss).backward()
            total += loss.detach()
            worst = torch.maximum(worst, loss.detach())
            losses.append(loss.detach())
            state.own = state.own + loss.detach()
            faults.at("backward", step)
            with job.update(loss, outputs):
                note_work()
                scaler.step(optimizer)
                faults.at("update", step)
                scaler.update()
                optimizer.zero_grad()
                if ema:
                    average(ema, net.head)
                if "late_write" in OPTIONS and step == LATE_STEP:
                    net.norms[7].running_var.data.mul_(2)
            if "tail" in OPTIONS:
                note_work()
                in_tail += loss.detach()
    note_counts(STEPS - 1)
    dist.barrier()
    weights = [getattr(tensor, "to_local", tensor.detach)() for tensor in net.state_dict().values()]
    return {"weights": weights, "ema": ema, "scaler": scaler, "sums": [total, worst, in_tail, losses, state.own]}


device = StandInDevice(capacity=0 if "full" in OPTIONS else 1 << 40).__enter__()
torch.manual_seed(0)
outside = Net() if "outside" in OPTIONS else None
faults.save_result("stand_in", train())
note_counts(STEPS)
