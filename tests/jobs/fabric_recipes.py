"""Loops with Fabric, under the name that TEST_FABRIC gives. Each returns all that must not depend on faults."""

import importlib
import os

import torch
from faults import at, digest, trace
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

package = importlib.import_module(os.environ.get("TEST_FABRIC", "lightning.fabric"))


def launched(**options):
    fabric = package.Fabric(accelerator="cpu", devices=2, **{"strategy": "ddp"} | options)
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


def tutorial(job, fabric=None):
    """3 epochs of 5 steps. Gradients are summed over 2 steps, also from one epoch into the next."""
    fabric = fabric or launched()
    fabric.seed_everything(0, workers=True)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer = fabric.setup(model, optimizer)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loaders = (DataLoader(TensorDataset(torch.randn(size, 4)), batch_size=2, shuffle=True) for size in (19, 7))
    loader, validation = fabric.setup_dataloaders(*loaders)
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
    return tutorial(job, fabric)
