"""Runs recipes as ordinary loops, for torchrun. No code of rankguard takes part, so it is the reference."""

import os
import sys

import faults
import recipes
import torch.distributed as dist
from plain_job import PlainJob

dist.init_process_group("gloo")
for name in sys.argv[1:] or recipes.RECIPES:
    result = recipes.named(name)(PlainJob(dist.get_rank(), dist.get_world_size()), *recipes.arguments(name))
    faults.save_result(name, result | {"draws": recipes.next_draws()})
dist.barrier()
os._exit(0)  # torch's caches keep groups alive, whose threads could abort an interpreter that is ending
