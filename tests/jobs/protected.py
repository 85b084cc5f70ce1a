"""Runs one recipe under rankguard's API."""

import sys

import faults
import recipes
from recorder import Recorder

import rankguard


@rankguard.resilient(callbacks=[Recorder()])
def train(job, name, *arguments):
    job.per_rank = rankguard.per_rank
    job.per_group = rankguard.per_group
    return recipes.named(name)(job, *arguments) | {"draws": recipes.next_draws()}


faults.at("import")
faults.save_result(sys.argv[1], train(sys.argv[1], *recipes.arguments(sys.argv[1])))
