"""A third trainer, protected through the public interface as the manual shows."""

import sys

import torch
import torch.distributed as dist
from faults import at, save_result, trace
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import rankguard


class Trainer:
    def __init__(self):
        self.steps = 0
        self.scores = []

    def set_up(self):
        torch.manual_seed(0)
        self.model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2)))
        loader = DataLoader(torch.randn(8, 4) + dist.get_rank(), 2, shuffle=True)
        return self.model, torch.optim.AdamW(self.model.parameters()), loader

    def backward(self, batch):
        loss = self.model(batch).square().mean()
        at("forward", self.steps)
        loss.backward()
        self.steps += 1
        return loss

    def validate(self):
        self.scores.append(torch.rand(()).item())
        at("validation", self.steps)
        dist.barrier()


def fit(loop):
    model, optimizer, loader = trainer.set_up()
    loop.protect(model=model, optimizer=optimizer)
    loop.watch(trainer=trainer)
    trace("set up", remembered=loop.remember("first", lambda: loop.resumes), resumes=loop.resumes)

    def step():
        batches = loop.take(1)
        if not batches:
            return "epoch end"
        loop.begin_update(trainer.backward(batches[0]))
        optimizer.step()
        at("update", trainer.steps)
        optimizer.zero_grad()
        return "step"

    def end_epoch():
        trainer.validate()
        loop.end_epoch()
        return "nowhere" if "lost" in sys.argv else None if len(trainer.scores) == 3 else "step"

    loop.run({"step": step, "epoch end": end_epoch}, first="step", loaders=[loader])
    return model


dist.init_process_group("gloo")
ranks = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(ranks, group=dist.new_group())
at("before")
trainer = Trainer()
model = None if "no_training" in sys.argv else rankguard.run_trainer(fit)
save_result("own", {"model": model, "scores": trainer.scores, "steps": trainer.steps, "ranks": ranks})
dist.destroy_process_group()
