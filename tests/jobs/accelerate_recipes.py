"""Loops with Accelerate. Each returns all that must not depend on faults."""

from functools import partial

import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from faults import at, digest, trace
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset

WINDOW = 3


class Noisy(Dataset):
    """It draws from the generator that dropout draws from."""

    def __init__(self, samples):
        self.rows = torch.linspace(-1, 1, samples * 4).reshape(samples, 4)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index] + torch.rand(4) / 10}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = Noisy(samples)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


def new_accelerator(**options):
    return Accelerator(cpu=True, gradient_accumulation_steps=WINDOW, **options)


def prepare_training(job, accelerator, kind=torch.optim.AdamW):
    set_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 4))
    optimizer = kind(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule, device_placement=[True, False, False])
    if job:
        job.protect(model=model, optimizer=optimizer)
    return model, optimizer, schedule


def prepare_loader(accelerator, dataset, workers=0, **options):
    """Of 5 batches for each of 2 ranks, if the dataset has 19 samples."""
    accelerator.dataloader_config = DataLoaderConfiguration(**options)
    shuffle = not isinstance(dataset, IterableDataset)
    return accelerator.prepare(DataLoader(dataset, batch_size=2, shuffle=shuffle, num_workers=workers))


def train_step(job, step, batch, accelerator, model, optimizer, schedule):
    at("top", step)
    trace("batch", step=step, digest=digest([batch, torch.get_rng_state()]))
    with accelerator.accumulate(model):
        loss = (model(batch["x"]) - batch["x"]).square().mean()
        accelerator.backward(loss)
        at("backward", step)
        with job.update(loss):
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            at("update", step)
            optimizer.zero_grad()
    at("tail", step)


def evaluate(accelerator, model, loader, step):
    model.eval()
    errors = []
    for batch in loader:
        with torch.no_grad():
            errors += accelerator.gather_for_metrics((model(batch["x"]) - batch["x"]).sum(1)).tolist()
        at("evaluation", step)
    model.train()
    return errors


def tutorial(job, accelerator=None):
    """3 epochs of 5 steps, with an evaluation inside an accumulation window and one after each epoch."""
    accelerator = accelerator or new_accelerator()
    model, optimizer, schedule = prepare_training(job, accelerator)
    loader = prepare_loader(accelerator, Noisy(19))
    validation = prepare_loader(accelerator, Noisy(7))
    scores = []
    for epoch in range(3):
        for step, batch in job.batches(loader):
            train_step(job, step, batch, accelerator, model, optimizer, schedule)
            if step % 5 == 3:
                scores.append(evaluate(accelerator, model, validation, step))
        scores.append(evaluate(accelerator, model, validation, 100 + epoch))
    accelerator.wait_for_everyone()
    accelerator.end_training()
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "scores": scores}


def before_made_outside():
    return [new_accelerator(mixed_precision="bf16")]


def made_outside(job, accelerator):
    return tutorial(job, accelerator) | {"prepared": len(accelerator._models)}


def loaders(job):
    """2 epochs of 5 steps with each kind of loader."""
    accelerator = new_accelerator()
    model, optimizer, schedule = prepare_training(job, accelerator)
    kinds = [
        prepare_loader(accelerator, Noisy(19), use_stateful_dataloader=True),
        prepare_loader(accelerator, Noisy(19), dispatch_batches=True),
        prepare_loader(accelerator, Stream(19)),
        prepare_loader(accelerator, Stream(19), dispatch_batches=False),
        prepare_loader(accelerator, Noisy(19), workers=2),
        prepare_loader(accelerator, Noisy(19), use_seedable_sampler=True),
        prepare_loader(accelerator, Noisy(19), dispatch_batches=True, use_stateful_dataloader=True),
    ]
    for loader in kinds:
        for step, batch in job.batches(loader, epochs=2):
            train_step(job, step, batch, accelerator, model, optimizer, schedule)
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def windows(job):
    """A step for each accumulation window, with a model and an optimizer that the job has to find."""
    accelerator = new_accelerator()
    model, optimizer, schedule = prepare_training(None, accelerator)
    loader = prepare_loader(accelerator, [{"x": row} for row in Noisy(19).rows])
    for step, window in job.batches(loader, epochs=3, per_step=WINDOW):
        for batch in window:
            with accelerator.accumulate(model):
                loss = (model(batch["x"]) - batch["x"]).square().mean()
                accelerator.backward(loss)
            trace("batch", step=step, digest=digest([batch, accelerator.sync_gradients]))
            at("backward", step)
        with job.update(loss):
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def zero(job):
    accelerator = new_accelerator()
    kind = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
    model, optimizer, schedule = prepare_training(job, accelerator, kind)
    for step, batch in job.batches(prepare_loader(accelerator, Noisy(19)), epochs=2):
        train_step(job, step, batch, accelerator, model, optimizer, schedule)
    return {"model": model}


def endless(loader):
    while True:
        yield from loader


def own_iterators(job):
    """12 steps with each way to take batches that job.batches() does not see."""
    accelerator = new_accelerator()
    model, optimizer, schedule = prepare_training(job, accelerator)
    stream = endless(prepare_loader(accelerator, Noisy(19)))
    seeded = prepare_loader(accelerator, Noisy(19), use_seedable_sampler=True)
    pair = prepare_loader(accelerator, Noisy(23)), prepare_loader(accelerator, Noisy(23))
    for step in job.steps(12):
        train_step(job, step, next(stream), accelerator, model, optimizer, schedule)
    batches = iter(seeded)
    for step in job.steps(12):
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(seeded)
            batch = next(batches)
        train_step(job, step, batch, accelerator, model, optimizer, schedule)
    for step, batch in job.batches(pair[0], epochs=2):
        train_step(job, step, {"x": batch["x"] + next(stream)["x"]}, accelerator, model, optimizer, schedule)
    for _ in range(2):
        for step, (one, other) in job.batches(zip(*pair, strict=True)):
            train_step(job, step, {"x": one["x"] + other["x"]}, accelerator, model, optimizer, schedule)
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def unusual(job):
    """A stateful validation loader, one that is left with `break`, a growing window, and skipped first batches."""
    accelerator = new_accelerator()
    model, optimizer, schedule = prepare_training(job, accelerator)
    loader = prepare_loader(accelerator, Noisy(19))
    validation = prepare_loader(accelerator, Noisy(7), use_stateful_dataloader=True)
    samples = prepare_loader(accelerator, Noisy(11))
    rest = accelerator.skip_first_batches(prepare_loader(accelerator, Stream(31)), 3)
    scores = []
    for step, batch in job.batches(loader, epochs=3):
        if step in (1, 6):
            scores.append(evaluate(accelerator, model, validation, step))
        if step == 7:
            scores.append(next(iter(samples))["x"].tolist())
        if step == 11:
            accelerator.gradient_accumulation_steps = 2
        train_step(job, step, batch, accelerator, model, optimizer, schedule)
    for step, batch in job.batches(rest):
        train_step(job, step, batch, accelerator, model, optimizer, schedule)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "scores": scores}
