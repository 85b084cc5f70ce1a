"""The loops of found_state.py. The first two add to the overhead benchmark's job, and use its model and batches."""

import math

import torch
from mlp import build
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from workload import args, backward, finished, loss_of

import rankguard

SAMPLES = []
VOCABULARY = {}
TABLE = None


class Sample:
    def __init__(self, number):
        self.word = f"word{number % 100_000}"


@rankguard.resilient
def changing_values(job):
    model, optimizer = build(args.width)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    job.protect(model=model, optimizer=optimizer)
    improvements = 0
    samples = 0
    best = math.inf
    losses = [1 / number for number in range(1, 100_001)]
    batch = torch.randn(64, 256)
    for step in job.steps(args.steps):
        loss = nn.functional.mse_loss(model(batch), batch.flip(1))
        batch = torch.randn(64, 256)
        with job.update(backward(loss, step, job.rank)):
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        samples += len(batch)
        losses.append(loss.item())
        if losses[-1] < best:
            best = losses[-1]
            improvements += 1
        finished(step, job.rank, model)


def large_constants():
    global TABLE
    SAMPLES.extend(map(Sample, range(1_000_000)))
    VOCABULARY.update((f"word{number}", number) for number in range(100_000))
    TABLE = torch.randn(1 << 18, 256, generator=torch.Generator().manual_seed(0))
    read_constants()


@rankguard.resilient
def read_constants(job):
    model, optimizer = build(args.width)
    job.protect(model=model, optimizer=optimizer)
    for step in job.steps(args.steps):
        row = VOCABULARY[SAMPLES[(step * job.world_size + job.rank) % len(SAMPLES)].word]
        loss = loss_of(model, step, job.rank) * TABLE[row].square().mean()
        with job.update(backward(loss, step, job.rank)):
            optimizer.step()
            optimizer.zero_grad()
        finished(step, job.rank, model)


@rankguard.resilient
def many_modules(job):
    """Its layers are narrow, so that the step is short for so many modules."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True, norm_first=True)
    model = DistributedDataParallel(nn.TransformerEncoder(layer, 40, enable_nested_tensor=False))
    optimizer = torch.optim.AdamW(model.parameters())
    job.protect(model=model, optimizer=optimizer)
    for step in job.steps(args.steps):
        inputs = torch.randn(4, 16, 64)
        loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
        with job.update(backward(loss, step, job.rank)):
            optimizer.step()
            optimizer.zero_grad()
        finished(step, job.rank, model)
