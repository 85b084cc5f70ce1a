"""The trainer's checkpoints, and starting from one."""
