"""One step of the benchmarks' model, as a plain DDP script. It notes when it has finished."""

import time
from pathlib import Path

import torch
import torch.distributed as dist
from mlp import build

dist.init_process_group("gloo")
model, optimizer = build()
model(torch.randn(64, 256)).square().mean().backward()
optimizer.step()
Path(f"finished_{dist.get_rank()}").write_text(str(time.monotonic()))
dist.barrier()
del model
dist.destroy_process_group()
