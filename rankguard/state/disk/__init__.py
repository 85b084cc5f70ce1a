"""Checkpoints, and a job's folder of them."""
