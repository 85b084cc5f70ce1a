"""The items that a script passes to `job.protect()`: reading their state, and restoring it."""
