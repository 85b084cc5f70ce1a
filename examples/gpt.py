"""A small character-level GPT, trained with DDP under rankguard.

rankguard run --worker_num=4 examples/gpt.py [--text FILE] [--steps N] [--out FOLDER]
"""

import math

import numpy as np
import torch
from inputs import CONTEXT, parse_arguments, read_passages
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import rankguard

WIDTH = 96
HEADS = 4
LAYERS = 2
BATCH_SIZE = 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.project_in = nn.Linear(WIDTH, 3 * WIDTH)
        self.project_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        query, key, value = self.project_in(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.project_out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class GPT(nn.Module):
    """Reads bytes, so any text file will do."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        return self.blocks(self.embedding(tokens) + self.positions[: tokens.shape[1]])


@rankguard.resilient
def train(job, args):
    torch.manual_seed(job.rank)
    passages = job.once(lambda: read_passages(args.text))
    loader = DataLoader(passages, BATCH_SIZE, sampler=DistributedSampler(passages, shuffle=True))
    model = DistributedDataParallel(GPT().to(job.device))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=args.steps + 1)
    state = job.protect(model=model, optimizer=optimizer, schedule=schedule, loss=rankguard.per_rank(math.nan))

    def report():
        if job.rank == 0:
            print(f"step {job.step}: loss {state.loss:.3f}")

    job.every(report, steps=max(1, args.steps // 8))
    for step, batch in job.batches(loader, epochs=math.ceil(args.steps / len(loader))):
        with job.attempt():
            tokens = batch.to(job.device, torch.long)
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            state.loss = loss.item()
            with job.update(loss):
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                if step + 1 == args.steps:
                    job.finish()
    moments = [tensor for entries in optimizer.state.values() for tensor in entries.values()]
    return job.rank, [tensor.cpu() for tensor in (*model.state_dict().values(), *moments)]


if __name__ == "__main__":
    arguments = parse_arguments()
    rank, arrays = train(arguments)
    if arguments.out:
        np.savez(arguments.out / f"rank_{rank}.npz", *arrays)
