"""The GPT of gpt.py, trained in a loop of Lightning's Fabric. It needs lightning.

rankguard run --worker_num=2 examples/gpt_fabric.py [--text FILE] [--steps N] [--out FOLDER]
"""

import math
import os

import numpy as np
import torch
from gpt import BATCH_SIZE, GPT
from inputs import parse_arguments, read_passages
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader

import rankguard

WINDOW = 2  # batches whose gradients are summed


@rankguard.resilient
def train(job, args):
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    fabric = Fabric(strategy="ddp", devices=devices, num_nodes=job.world_size // devices)
    fabric.launch()
    fabric.seed_everything(0)
    passages = job.once(lambda: read_passages(args.text))
    loader = fabric.setup_dataloaders(DataLoader(passages, BATCH_SIZE, shuffle=True))
    model = GPT()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    job.protect(model=model, optimizer=optimizer)
    epochs = math.ceil(args.steps / math.ceil(len(loader) / WINDOW))
    for step, window in job.batches(loader, epochs=epochs, per_step=WINDOW):
        with job.attempt():
            for index, batch in enumerate(window):
                tokens = batch.long()
                with fabric.no_backward_sync(model, enabled=index < len(window) - 1):
                    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
                    fabric.backward(loss / len(window))
            if step % max(1, args.steps // 8) == 0:
                fabric.print(f"step {step}: loss {loss.item():.3f}")
            with job.update(loss):
                optimizer.step()
                optimizer.zero_grad()
                if step + 1 == args.steps:
                    job.finish()
    if args.out:
        np.savez(args.out / f"rank_{job.rank}.npz", *(tensor.cpu() for tensor in model.state_dict().values()))


if __name__ == "__main__":
    train(parse_arguments())
