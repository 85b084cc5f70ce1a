"""Writes a job's curves for TensorBoard or Weights & Biases: one run through all faults, and each point once."""

from rankguard.trackers.tensorboard_run import TensorBoardRun
from rankguard.trackers.wandb_run import WandbRun

__all__ = ["TensorBoardRun", "WandbRun"]
