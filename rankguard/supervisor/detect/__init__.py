"""Finds hangs, deadlocks and stragglers, and the root cause of a fault."""
