"""Runs one recipe as protected.py does, with a block of job.attempt() around each step."""

import importlib
import sys

import add_attempt_blocks
import faults
from recorder import Recorder

import rankguard

add_attempt_blocks.install()
recipes = importlib.import_module("recipes")


@rankguard.resilient(callbacks=[Recorder()])
def train(job, name, *arguments):
    job.per_rank = rankguard.per_rank
    job.per_group = rankguard.per_group
    faults.trace("entered")
    return recipes.named(name)(job, *arguments) | {"draws": recipes.next_draws()}


faults.at("import")
faults.save_result(sys.argv[1], train(sys.argv[1], *recipes.arguments(sys.argv[1])))
