"""Loops with Fabric, under the name that TEST_FABRIC gives. Each returns all that must not depend on faults."""

import importlib
import os

import torch
from faults import at, digest, trace
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, TensorDataset

package = importlib.import_module(os.environ.get("TEST_FABRIC", "lightning.fabric"))


def launched(**options):
    fabric = package.Fabric(accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), **{"strategy": "ddp"} | options)
    fabric.launch()
    return fabric


def evaluate(fabric, model, loader, step):
    model.eval()
    errors = []
    for (x,) in loader:
        with torch.no_grad():
            errors += fabric.all_gather((model(x) - x).sum(1)).flatten().tolist()
        at("evaluation", step)
    model.train()
    return errors


def tutorial(job, fabric=None, is_named=True):
    """3 epochs of 5 steps. Gradients are summed over 2 steps, also from one epoch into the next."""
    fabric = fabric or launched()
    fabric.seed_everything(0, workers=True)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer = fabric.setup(model, optimizer)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loaders = (DataLoader(TensorDataset(torch.randn(size, 4)), batch_size=2, shuffle=True) for size in (20, 7))
    loader, validation = fabric.setup_dataloaders(*loaders)
    if is_named:
        job.protect(model=model, optimizer=optimizer)
    scores = []
    for epoch in range(3):
        for step, (x,) in job.batches(loader):
            at("top", step)
            trace("batch", step=step, digest=digest([x, torch.get_rng_state()]))
            is_accumulating = step % 2 == 0
            with fabric.no_backward_sync(model, enabled=is_accumulating):
                loss = (model(x) - x).square().mean()
                fabric.backward(loss)
            at("backward", step)
            if not is_accumulating:
                with job.update(loss):
                    fabric.clip_gradients(model, optimizer, max_norm=1.0)
                    optimizer.step()
                    at("update", step)
                    optimizer.zero_grad()
                    schedule.step()
        scores.append(evaluate(fabric, model, validation, epoch))
    return {"model": model, "optimizer": optimizer, "schedule": schedule.get_last_lr(), "scores": scores}


def before_launched_outside():
    return [launched(precision="bf16-mixed")]


def launched_outside(job, fabric):
    return tutorial(job, fabric, is_named=False)


def own_iterator(job):
    """12 steps that take their own batches, with a gradient scaler that grows every third step."""
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
    fabric = launched(plugins=package.plugins.MixedPrecision("16-mixed", "cpu", scaler))
    del scaler
    fabric.seed_everything(0)
    model = nn.Linear(4, 4)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    loader = fabric.setup_dataloaders(DataLoader(TensorDataset(torch.randn(19, 4)), batch_size=2, shuffle=True))
    batches = iter(loader)
    for step in job.steps(12):
        at("top", step)
        try:
            (x,) = next(batches)
        except StopIteration:
            batches = iter(loader)
            (x,) = next(batches)
        trace("batch", step=step, digest=digest(x))
        loss = (model(x) - x).square().mean()
        fabric.backward(loss)
        at("backward", step)
        with job.update(loss):
            optimizer.step()
            optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer, "scaler": fabric.strategy.precision.scaler}


def sharded(job):
    """12 steps under fully_shard, which keeps the gradients of two steps in three to itself."""

    def shard(model, mesh):
        fully_shard(model[0], mesh=mesh["data_parallel"])
        return fully_shard(model, mesh=mesh["data_parallel"])

    strategy = package.strategies.ModelParallelStrategy(shard, data_parallel_size=2, tensor_parallel_size=1)
    fabric = launched(strategy=strategy)
    fabric.seed_everything(0)
    model = fabric.setup(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 4)))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.01))
    loader = fabric.setup_dataloaders(DataLoader(TensorDataset(torch.randn(24, 4)), batch_size=2, shuffle=True))
    job.protect(model=model, optimizer=optimizer)
    for step, (x,) in job.batches(loader, epochs=2):
        at("top", step)
        with fabric.no_backward_sync(model, enabled=step % 3 < 2):
            loss = (model(x) - x).square().mean()
            fabric.backward(loss)
        at("backward", step)
        if step % 3 == 2:
            with job.update(loss):
                optimizer.step()
                optimizer.zero_grad()
    return {"model": [parameter.full_tensor() for parameter in model.parameters()]}


def zero(job):
    """12 steps with an optimizer whose state is split."""
    fabric = launched()
    fabric.seed_everything(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
    model, optimizer = fabric.setup(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = fabric.setup_dataloaders(DataLoader(TensorDataset(torch.randn(24, 4)), batch_size=2, shuffle=True))
    job.protect(model=model, optimizer=optimizer)
    for step, (x,) in job.batches(loader, epochs=2):
        at("top", step)
        loss = (model(x) - x).square().mean()
        fabric.backward(loss)
        at("backward", step)
        with job.update(loss):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return {"model": model}
