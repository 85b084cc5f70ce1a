"""The tasks' data, and each rank's batches of it."""
