"""What a training script imports: the job, the recovery loop, and an adapter for each framework."""

from rankguard.worker.callbacks import Callback, Incident
from rankguard.worker.decorator import resilient
from rankguard.worker.export import load, save
from rankguard.worker.job import Job
from rankguard.worker.protected.api import State, per_group, per_rank

__all__ = ["Callback", "Incident", "Job", "State", "load", "per_group", "per_rank", "resilient", "save"]
