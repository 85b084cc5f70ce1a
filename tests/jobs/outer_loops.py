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


def save_if_best(job, model, best):
    score = validate(job, model)
    if score < best and job.rank == 0:
        torch.save(model.module.state_dict(), faults.OUT / "best.pt")
    return min(score, best)


def fit(job, model, optimizer, epochs, best):
    """It stops early, and goes back to the weights of its first epoch."""
    for epoch in tqdm(range(epochs), disable=True):
        train_one_epoch(job, model, optimizer, sharded(DATA))
        best = save_if_best(job, model, best)
        if epoch == 0:
            first = copy.deepcopy(model.module.state_dict())
        if epoch == 1:
            trace("stopped", step=job.step)
            break
    if epochs:
        model.module.load_state_dict(first)
    return best


def phases(job, epochs):
    """One helper is called for three phases, of which the first is empty. A while loop and a for loop follow."""
    model, optimizer = build(job)
    job.protect(model=model, optimizer=optimizer)
    best = fit(job, model, optimizer, 0, 1e9)
    best = fit(job, model, optimizer, 9, best)
    teacher = copy.deepcopy(model.module).eval()
    while True:
        train_one_epoch(job, model, optimizer, sharded(DATA))
        best = save_if_best(job, model, best)
        drawn = torch.rand(1)
        if job.epoch == 3:
            break
    offset = drawn + torch.rand(1) + best * 1e-3
    for epoch in range(epochs):
        if epoch == 0:
            counts = []
        counts.append(distil(job, model, optimizer, lambda inputs: teacher(inputs) + offset))
        best = save_if_best(job, model, best)
    return {"model": model, "others": [best, counts]}


def distil(job, model, optimizer, target):
    model.train()
    for _, batch in job.batches(sharded(DATA)):
        train_step(job, model, optimizer, batch, target)
    return job.step


def folds(job, epochs):
    """The top of some iterations makes what later ones use."""
    scores = []
    best = 1e9
    for _ in range(2):
        model, optimizer = build(job)
        job.protect(model=model, optimizer=optimizer)
        loader = sharded(Subset(DATA, range(8)))
        for epoch in range(epochs):
            if epoch == 0:
                loader = sharded(DATA)
            if epoch == 1:
                optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.5)
                job.protect(optimizer=optimizer)
            train_one_epoch(job, model, optimizer, loader)
            best = save_if_best(job, model, best)
        scores.append(validate(job, model))
    return {"model": model, "optimizer": optimizer, "others": [best, scores]}


def streams(job, epochs):
    """Iterators outlive the loops that advance them: as the loader, and inside a zip or a generator."""

    def for_ever(loader):
        while True:
            yield from loader

    def pairs(first, second):
        for _ in range(4):
            yield next(first), next(second)

    model, optimizer = build(job)
    job.protect(model=model, optimizer=optimizer)
    endless = for_ever(DataLoader(DATA, 6, shuffle=True, drop_last=True))
    noise = (torch.randn(8) for _ in itertools.count())
    for _ in range(epochs):
        for step, batch in job.batches(endless):
            train_step(job, model, optimizer, batch)
            if step % 4 == 3:
                break
    for _ in range(epochs):
        for _, ((inputs, labels), added) in job.batches(zip(itertools.islice(endless, 4), noise, strict=False)):
            train_step(job, model, optimizer, (inputs + added, labels))
    for _, ((inputs, labels), added) in job.batches(pairs(endless, noise)):
        if os.environ.get("TEST_STEP_TAKES_TOO"):
            next(noise)
        train_step(job, model, optimizer, (inputs + added, labels))
    return {"model": model}


@rankguard.resilient
def train(job, name, epochs=3):
    return globals()[name](job, int(epochs)) | {"end": [job.step, job.epoch, torch.rand(1)]}


faults.save_result("outer_loops", train(*sys.argv[1:]))
