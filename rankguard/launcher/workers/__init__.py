"""The ranks of this host and their processes."""
