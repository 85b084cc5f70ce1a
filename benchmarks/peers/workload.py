"""What every contender's job shares: the batches, the fault, the log of steps and the checkpoint."""

import argparse
import json
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
import xxhash
from contenders import CHECKPOINT_EVERY, FAULT_RANK, FAULT_STEP, HANG_SECONDS, RANKS
from torch import nn

HANG_TIMEOUT = timedelta(seconds=HANG_SECONDS)

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=FAULT_STEP + 5)
parser.add_argument("--fault", choices=["kill", "raise", "freeze"])
parser.add_argument("--fault_step", type=int, default=FAULT_STEP)
parser.add_argument("--width", type=int, default=768)
parser.add_argument("--replicas_needed", type=int, default=RANKS, help="for torchft")
args = parser.parse_args()
_CHECKPOINT = Path("checkpoint.pt")
_FAULT_TIME = Path("fault_time")


def loss_of(model, step, rank):
    inputs = torch.randn(64, 256, generator=torch.Generator().manual_seed(1000 * step + rank))
    return nn.functional.mse_loss(model(inputs), inputs.flip(1))


def backward(loss, step, rank):
    if args.fault and (step, rank) == (args.fault_step, FAULT_RANK) and not _FAULT_TIME.exists():
        _FAULT_TIME.write_text(str(time.monotonic()))
        if args.fault == "raise":
            raise RuntimeError("HCCEError: the link to a peer failed")
        os.kill(os.getpid(), signal.SIGKILL if args.fault == "kill" else signal.SIGSTOP)
    loss.backward()
    return loss


def finished(step, rank, model):
    with Path(f"steps_{rank}.jsonl").open("a") as log:
        print(json.dumps([step, time.monotonic()]), file=log)
    if step == args.steps - 1:
        weights = nn.utils.parameters_to_vector(model.parameters()).detach()
        Path(f"weights_{rank}").write_text(xxhash.xxh3_64_hexdigest(weights.numpy()))


def train_with_checkpoints(model, optimizer, rank, heartbeat=lambda: None):
    """A run with no fault saves nothing, so that it stands for training's bare cost."""
    first = 0
    if _CHECKPOINT.exists():
        saved = torch.load(_CHECKPOINT, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["steps"]
    for step in range(first, args.steps):
        backward(loss_of(model, step, rank), step, rank)
        optimizer.step()
        optimizer.zero_grad()
        finished(step, rank, model)
        heartbeat()
        if args.fault and rank == 0 and (step + 1) % CHECKPOINT_EVERY == 0:
            draft = _CHECKPOINT.with_suffix(".tmp")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "steps": step + 1}, draft)
            draft.replace(_CHECKPOINT)
