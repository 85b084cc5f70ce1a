"""Processes, signals, ports and background work."""
