"""Runs a JAX recipe as ordinary loops. Its arguments: NAME [COORDINATOR RANKS]; with none, JAX finds the cluster."""

import sys

import faults
import jax
import jax_recipes
from plain_job import PlainJob

name, *cluster = sys.argv[1:]
if cluster:
    endpoint, size = cluster
    settings = {"cluster_detection_method": "deactivate", "coordinator_bind_address": endpoint}
    jax.distributed.initialize(endpoint, int(size), faults.RANK, **settings)
else:
    jax.distributed.initialize(cluster_detection_method="ompi")
faults.save_result(name, jax_recipes.run(name, PlainJob(jax.process_index(), jax.process_count())))
