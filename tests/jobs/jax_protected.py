"""Runs one of the JAX recipes under rankguard's API."""

import sys

import faults
import jax_recipes
from recorder import Recorder

import rankguard


@rankguard.resilient(framework="jax", callbacks=[Recorder()])
def train(job, name):
    job.per_rank = rankguard.per_rank
    faults.trace("entered")
    return jax_recipes.run(name, job)


faults.at("import")
faults.save_result(sys.argv[1], train(sys.argv[1]))
