"""What a training script imports: the job, the recovery loop, and an adapter for each framework."""

from rankguard.worker.callbacks import Callback, Incident
from rankguard.worker.decorator import resilient
from rankguard.worker.export import load, save
from rankguard.worker.job import Job
from rankguard.worker.protected.api import State, per_group, per_rank
from rankguard.worker.trainers.loop import TrainerLoop
from rankguard.worker.trainers.process import run_trainer

__all__ = [
    "Callback",
    "Incident",
    "Job",
    "State",
    "TrainerLoop",
    "load",
    "per_group",
    "per_rank",
    "resilient",
    "run_trainer",
    "save",
]
