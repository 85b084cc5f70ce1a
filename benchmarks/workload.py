"""The benchmark's job: an MLP of about 1M parameters under DDP, as a plain script or with rankguard.

The plain form saves every 10 steps if it is to be killed, and resumes as torchrun's users do.
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from mlp import build
from torch import nn

import rankguard

KILLED_RANK = 2
CHECKPOINT_EVERY = 10

parser = argparse.ArgumentParser()
parser.add_argument("form", choices=["plain", "rankguard"])
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--kill_at", type=int)
args = parser.parse_args()
rank = int(os.environ["RANK"])
log = (args.out / f"steps_{rank}.jsonl").open("a", buffering=1)


def backward(model, step):
    inputs = torch.randn(64, 256, generator=torch.Generator().manual_seed(1000 * step + rank))
    loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
    killed = args.out / "killed"
    if (step, rank) == (args.kill_at, KILLED_RANK) and not killed.exists():
        killed.write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()
    return loss


def finished(step):
    print(json.dumps([step, time.monotonic()]), file=log)


def plain():
    # Each attempt needs store keys of its own, or it may read the last one's addresses.
    store, _, size = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=size)
    model, optimizer = build()
    checkpoint, first = args.out / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["steps"]
    for step in range(first, args.steps):
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()
        finished(step)
        if args.kill_at and rank == 0 and (step + 1) % CHECKPOINT_EVERY == 0:
            draft = checkpoint.with_suffix(".tmp")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "steps": step + 1}, draft)
            draft.replace(checkpoint)
    dist.barrier()


@rankguard.resilient
def protected(job):
    model, optimizer = build()
    job.protect(model=model, optimizer=optimizer)
    for step in job.steps(args.steps):
        with job.update(backward(model, step)):
            optimizer.step()
            optimizer.zero_grad()
        finished(step)


plain() if args.form == "plain" else protected()
dist.destroy_process_group()
