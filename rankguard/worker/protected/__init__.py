"""The items that a script passes to `job.protect()`."""
