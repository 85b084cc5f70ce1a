"""Checks of this host: its GPUs, as NVML reports them, and the user's own command."""
