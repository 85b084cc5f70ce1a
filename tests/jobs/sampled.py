"""Records the samples of each step. Its one argument has its settings, as JSON."""

import json
import sys
from types import SimpleNamespace

import torch
from faults import at, save_result, trace
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import rankguard

DEFAULTS = {"samples": 48, "batch": 2, "epochs": 1, "per_step": 1, "loader": "sampler", "options": {}, "skip": [0, 0]}
settings = SimpleNamespace(**DEFAULTS | {"total_steps": 1000} | json.loads(sys.argv[1]))


class Noisy:
    def __len__(self):
        return settings.samples

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


class Shares(IterableDataset):
    def __init__(self, job):
        self.own = range(job.rank, settings.samples, job.world_size)

    def __iter__(self):
        return (torch.tensor(float(index)) for index in self.own)


class Counter:
    def __init__(self):
        self.given = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.given += 1
        return torch.tensor([self.given - 1.0])

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def loop(job):
    if settings.loader == "steps":
        return ((step, torch.tensor([step, step + 0.5])) for step in job.steps(settings.samples))
    if settings.loader == "item":
        job.protect(counter=rankguard.per_rank(counter := Counter()))
        return ((step, next(counter)) for step in job.steps(settings.samples))
    if settings.loader == "stream":
        loader = DataLoader(Shares(job), settings.batch)
    else:
        loader = DataLoader(Noisy(), settings.batch, sampler=DistributedSampler(Noisy()), **settings.options)
    return job.batches(loader, settings.epochs, settings.per_step)


class Faults(rankguard.Callback):
    def on_resume(self, incident):
        at("resume")


@rankguard.resilient(callbacks=[Faults()])
def train(job):
    torch.manual_seed(job.rank)
    model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout()))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=settings.total_steps)
    job.protect(model=model, optimizer=optimizer, schedule=schedule)
    job.every(lambda: at("every", job.step), steps=1)
    for step, batch in loop(job):
        if settings.skip[0] <= job.step < settings.skip[1]:
            continue
        at("top", step)
        values = torch.cat(batch) if settings.per_step > 1 else batch
        trace("step", step=step, epoch=job.epoch, samples=values.long().tolist())
        model(values[:, None]).square().mean().backward()
        with job.update():
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    save_result("sampled", {"model": model, "optimizer": optimizer, "step": job.step, "next": torch.rand(1)})


train()
