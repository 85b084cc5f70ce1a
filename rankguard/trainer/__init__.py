"""A trainer for those who would rather not write the loop. It is a client of `rankguard.resilient`."""

from rankguard.trainer.backend import Backend
from rankguard.trainer.entry import train
from rankguard.trainer.errors import ConfigError, TrainingError

__all__ = ["Backend", "ConfigError", "TrainingError", "train"]
