"""Torch jobs whose own loops go round the job's: `outer_loops.py RECIPE [EPOCHS]`."""

import copy
import itertools
import os
import sys

import faults
import torch
from faults import at, trace
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset
from tqdm import tqdm

import rankguard

torch.manual_seed(0)
DATA = TensorDataset(torch.randn(32, 8), torch.randn(32, 1))


def build(job):
    """Its weights are too large to be kept with every record."""
    width = int(os.environ.get("TEST_WIDTH", "2048"))
    torch.manual_seed(job.rank)
    net = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.1), nn.Linear(width, 1))
    return DistributedDataParallel(net), torch.optim.AdamW(net.parameters(), 1e-3)


def sharded(dataset, **options):
    return DataLoader(dataset, 4, sampler=DistributedSampler(dataset), **options)


def train_step(job, model, optimizer, batch, target=None):
    at("top", job.step)
    inputs, labels = batch
    loss = (model(inputs) - (labels if target is None else target(inputs))).square().mean()
    loss.backward()
    with job.update(loss):
        optimizer.step()
        optimizer.zero_grad()


def train_one_epoch(job, model, optimizer, loader):
    model.train()
    for _, batch in job.batches(loader):
        train_step(job, model, optimizer, batch)


@torch.no_grad()
def validate(job, model):
    """Its loader draws a seed from the global generator."""
    model.eval()
    score = sum(float((model.module(inputs) - labels).square().sum()) for inputs, labels in DataLoader(DATA, 16))
    score = job.gather(score)[0]
    at("validation", job.step)
    trace("validation", step=job.step, epoch=job.epoch, score=score)
    return score


def usual(job, epochs):
    model, optimizer = build(job)
    plateau = ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    averaged = AveragedModel(model.module)
    state = job.protect(model=model, optimizer=optimizer, plateau=plateau, averaged=averaged, best=1e9, stale=0)
    untrained = copy.deepcopy(model.module)
    loader = sharded(DATA)
    for epoch in tqdm(range(epochs), disable=True):
        loader.sampler.set_epoch(epoch)
        train_one_epoch(job, model, optimizer, loader)
        score = validate(job, model)
        plateau.step(score)
        averaged.update_parameters(model.module)
        state.best, state.stale = (score, 0) if score < state.best else (state.best, state.stale + 1)
        if state.stale == 4:
            break
    update_bn((at("update_bn") or inputs for inputs, _ in loader), averaged)
    return {"model": model, "optimizer": optimizer, "averaged": averaged, "others": [state.best, epoch, untrained]}


def drawn_at_the_top(job, epochs):
    """Each epoch validates first, and builds its loader from what it draws. Both ends of an iteration draw."""
    model, optimizer = build(job)
    state = job.protect(model=model, optimizer=optimizer, scores=[])
    while job.epoch < epochs:
        state.scores.append(score := validate(job, model))
        chosen = torch.randperm(len(DATA))[:24].roll(int(score * 1e3) + len(state.scores))
        train_one_epoch(job, model, optimizer, sharded(Subset(DATA, chosen.tolist())))
        torch.rand(job.rank + 1)
    return {"model": model, "scores": state.scores}


def stages(job, epochs):
    """Nested loops, an optimizer for each stage, two loaders that take turns, and a teacher from the first stage."""
    model, optimizer = build(job)
    job.protect(model=model, optimizer=optimizer)
    loaders = [DataLoader(DATA, 16, shuffle=True, generator=torch.Generator().manual_seed(seed)) for seed in (1, 2)]
    for _ in range(epochs):
        train_one_epoch(job, model, optimizer, loaders[0])
    teacher = copy.deepcopy(model.module).eval()
    for _, rate in enumerate([1e-6, 1e-7]):
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.5)
        job.protect(optimizer=optimizer)
        for epoch in itertools.count():
            offset = job.once(lambda: torch.randn(1))
            train_one_epoch(job, model, optimizer, loaders[0])
            for _, batch in job.batches(loaders[1]):
                train_step(job, model, optimizer, batch, lambda inputs, offset=offset: teacher(inputs) + offset)
            if epoch + 1 == epochs:
                break
    return {"model": model, "teacher": teacher}


def breaks(job, epochs):
    """Each epoch's first two batches, taken in four ways; the code after each loop changes the weights."""
    model, optimizer = build(job)
    job.protect(model=model, optimizer=optimizer)
    loader = DataLoader(DATA, 4, shuffle=True)

    def shrink():
        model.module[0].weight.data *= 0.9
        at("after", job.step)

    for _ in range(epochs):
        for step, batch in job.batches(loader):
            train_step(job, model, optimizer, batch)
            if step % 2:
                break
        shrink()
        for _, batch in job.batches(loader):
            if job.step % 8 == 4:
                break
            train_step(job, model, optimizer, batch)
        shrink()
        progress = tqdm(job.batches(loader), disable=True)
        for step, batch in progress:
            train_step(job, model, optimizer, batch)
            if step % 2:
                break
        shrink()
        for _, batch in itertools.islice(job.batches(loader), 2):
            train_step(job, model, optimizer, batch)
        shrink()
    return {"model": model, "optimizer": optimizer}


@rankguard.resilient
def train(job, name, epochs=3):
    return globals()[name](job, int(epochs)) | {"end": [job.step, job.epoch, torch.rand(1)]}


faults.save_result("outer_loops", train(*sys.argv[1:]))
