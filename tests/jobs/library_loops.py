"""Runs a recipe of accelerate_recipes.py or fabric_recipes.py: plainly, protected, or with job.attempt() too."""

import contextlib
import importlib
import os
import sys
from itertools import chain, count, islice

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

    def batches(self, loader, epochs=1, per_step=1):
        """A window's batches are loaded one by one, as the step asks for them."""
        for _ in range(epochs):
            batches = iter(loader)
            for batch in batches:
                rest = islice(batches, per_step - 1)
                yield next(self._steps), chain([batch], _until_last(loader, rest)) if per_step > 1 else batch

    def update(self, *values):
        return contextlib.nullcontext()


def _until_last(loader, batches):
    """Accelerate forgets which batch was the last once it is asked for another."""
    while not loader.end_of_dataloader and (batch := next(batches, None)) is not None:
        yield batch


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
if mode == "plain":
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    os._exit(0)  # gloo's threads may abort an interpreter that is ending
