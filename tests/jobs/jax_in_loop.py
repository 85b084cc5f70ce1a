"""Runs another JAX job, with a block of job.attempt() around each step. The first argument names that job's module."""

import runpy
import sys

import add_attempt_blocks
import faults
import jax

from rankguard import resilient  # noqa: F401 (the launcher looks for the API's use)


def note_lowering(event, seconds, **_):
    if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
        faults.trace("lowered")


jax.monitoring.register_event_duration_secs_listener(note_lowering)
add_attempt_blocks.install()
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
