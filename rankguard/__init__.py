"""rankguard: distributed training that goes on after a fault, to the same bits."""

from typing import TYPE_CHECKING

from rankguard.common import rejoining
from rankguard.errors import CheckpointError, PeerFailed, ResultError, UsageError
from rankguard.proto import debugger

if TYPE_CHECKING:
    from rankguard.integrations.protection import protect
    from rankguard.worker import (
        Callback,
        Incident,
        Job,
        State,
        TrainerLoop,
        load,
        per_group,
        per_rank,
        resilient,
        run_trainer,
        save,
    )

__all__ = [
    "Callback",
    "CheckpointError",
    "Incident",
    "Job",
    "PeerFailed",
    "ResultError",
    "State",
    "TrainerLoop",
    "UsageError",
    "load",
    "per_group",
    "per_rank",
    "protect",
    "resilient",
    "run_trainer",
    "save",
]

rejoining.prepare()  # in a fresh interpreter; a forked worker has imported this package before it got its rank
debugger.prepare()


def __getattr__(name: str) -> object:
    # Loaded on first use: the launcher and the controller have no need of the worker or of numpy.
    if name == "protect":
        from rankguard.integrations import protection

        return protection.protect
    if name in __all__:
        from rankguard import worker

        return getattr(worker, name)
    raise AttributeError(f"module 'rankguard' has no attribute {name!r}")
