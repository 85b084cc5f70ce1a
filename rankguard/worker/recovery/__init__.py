"""A worker's part in a recovery."""
