"""Faults on request, for `--inject` and `rankguard drill`."""
