"""Binds workers to CPUs and NUMA nodes."""
