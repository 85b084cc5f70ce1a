"""The `rankguard` command and the per-host agent: options, processes and logs."""
