"""Runs a recipe of accelerate_recipes.py or fabric_recipes.py: plainly, protected, or with job.attempt() too."""

import contextlib
import importlib
import os
import sys
from itertools import count

import faults
import torch

import rankguard


class PlainJob:
    """Leaves the loops as their tutorials write them."""

    def __init__(self):
        self._steps = count()

    def protect(self, **items):
        pass

    def steps(self, n):
        return (next(self._steps) for _ in range(n))

    def batches(self, loader, epochs=1):
        for _ in range(epochs):
            for batch in loader:
                yield next(self._steps), batch

    def update(self, *values):
        return contextlib.nullcontext()


def run(job, recipe, outside):
    faults.trace("entered")
    return recipe(job, *outside) | {"draws": torch.rand(4)}


mode, module, name = sys.argv[1:]
if mode == "in_loop":
    importlib.import_module("add_attempt_blocks").install()
recipes = importlib.import_module(module)
recipe = getattr(recipes, name)
outside = getattr(recipes, f"before_{name}", tuple)()
result = run(PlainJob(), recipe, outside) if mode == "plain" else rankguard.resilient(run)(recipe, outside)
faults.save_result(name, result)
if mode == "plain" and torch.distributed.is_initialized():
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads may abort an interpreter that ends with its group alive
