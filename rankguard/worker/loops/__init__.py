"""The loops of `job.steps()` and `job.batches()`."""
