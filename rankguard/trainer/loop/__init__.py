"""The training loop, and what rank 0 does between its steps."""
