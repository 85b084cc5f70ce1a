"""The health of this host's NVIDIA GPUs, as NVML reports it."""
