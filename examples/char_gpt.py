"""A character-level GPT in the shape of nanoGPT's train.py, ported with the README's lines alone.

rankguard run --nproc_per_node=4 examples/char_gpt.py [--text=FILE] [--max_steps=N] [--width=N] ...

It names only the model and the optimizer. rankguard finds the rest, such as the prefetched batch and the best score.
"""

import argparse
import math
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankguard

# The settings. Each is a flag too.
text = ""  # a file; without one, Python's own documentation topics
out_dir = "out"
seed = 7
context = 64
width = 96
heads = 4
layers = 2
dropout = 0.1
batch_size = 8
micro_steps = 2
max_steps = 300
warmup_steps = 20
max_rate = 5e-3
min_rate = 5e-4
max_grad_norm = 1.0
scale_growth_interval = 100
eval_interval = 50
eval_batches = 10
log_interval = 10

settings = {name: value for name, value in globals().items() if name[0] != "_" and type(value) in (int, float, str)}
parser = argparse.ArgumentParser(description="Trains a character-level GPT.")
for name, default in settings.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
config = vars(parser.parse_args())
globals().update(config)

corpus = Path(text).read_text(encoding="utf-8") if text else "".join(topics.values())
vocabulary = {character: index for index, character in enumerate(sorted(set(corpus)))}
encoded = torch.tensor([vocabulary[character] for character in corpus])
splits = dict(zip(("train", "val"), encoded.tensor_split([len(encoded) * 9 // 10]), strict=True))
if len(splits["val"]) <= context:
    parser.error(f"the text has {len(corpus)} characters, and its last tenth must have more than {context}")


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters = nn.Embedding(len(vocabulary), width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(vocabulary), bias=False)
        self.characters.weight = self.head.weight
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, inputs, targets):
        mask = nn.Transformer.generate_square_subsequent_mask(context, inputs.device)
        hidden = self.characters(inputs) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.head(self.norm(hidden))
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def get_batch(split, device):
    data = splits[split]
    offsets = torch.randint(len(data) - context, (batch_size, 1))
    rows = data[offsets + torch.arange(context + 1)].to(device)
    return rows[:, :-1], rows[:, 1:]


@torch.no_grad()
def evaluate(model, device):
    model.eval()
    losses = [model(*get_batch("val", device)).item() for _ in range(eval_batches)]
    model.train()
    return sum(losses) / len(losses)


def rate_at(step):
    if step < warmup_steps:
        return max_rate * (step + 1) / warmup_steps
    progress = (step - warmup_steps) / (max_steps - warmup_steps)
    return min_rate + (max_rate - min_rate) * (1 + math.cos(math.pi * progress)) / 2


@rankguard.resilient
def train(job):
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    is_main = dist.get_rank() == 0
    tokens_per_step = dist.get_world_size() * micro_steps * batch_size * context
    torch.manual_seed(seed + dist.get_rank())
    Path(out_dir).mkdir(parents=True, exist_ok=True)

    raw_model = GPT().to(device)
    model = DistributedDataParallel(raw_model)
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], weight_decay=0.1)
    scaler = torch.amp.GradScaler(device.type, growth_interval=scale_growth_interval)
    autocast = torch.autocast(device.type, torch.float16, enabled=on_gpu)
    job.protect(model=model, optimizer=optimizer)

    best_val_loss = math.inf
    throughput = None
    inputs, targets = get_batch("train", device)
    last_time = time.time()
    for step in job.steps(max_steps):
        with job.attempt():
            for group in optimizer.param_groups:
                group["lr"] = rate_at(step)

            if is_main and step % eval_interval == 0:
                val_loss = evaluate(raw_model, device)
                print(f"step {step}: val loss {val_loss:.4f}")
                if val_loss < best_val_loss:
                    best_val_loss = val_loss
                    checkpoint = {
                        "model": raw_model.state_dict(),
                        "optimizer": optimizer.state_dict(),
                        "step": step,
                        "best_val_loss": best_val_loss,
                        "config": config,
                    }
                    torch.save(checkpoint, Path(out_dir, "best.pt"))

            for micro_step in range(micro_steps):
                model.require_backward_grad_sync = micro_step == micro_steps - 1
                with autocast:
                    loss = model(inputs, targets) / micro_steps
                inputs, targets = get_batch("train", device)  # while a GPU is still busy with the forward pass
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
            with job.update(loss):
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

            now = time.time()
            speed = tokens_per_step / (now - last_time)
            last_time = now
            throughput = speed if throughput is None else 0.9 * throughput + 0.1 * speed
            if is_main and step % log_interval == 0:
                print(f"step {step}: loss {loss.item() * micro_steps:.4f}, {throughput:,.0f} tokens/s")

    if is_main:
        print(f"best val loss {best_val_loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    train()
