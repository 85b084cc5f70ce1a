"""TRL's reference model under `sync_ref_model`, which a callback moves towards the trained model now and then."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rankguard.worker import per_group


def as_item(trainer: Any) -> object:
    """None if there is no such model. As found state, each rank would copy all of it to the launcher."""
    model = _synced_model(trainer)
    if model is None or any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        return model
    return per_group(model, range(trainer.args.world_size))


def is_synced_now(trainer: Any) -> bool:
    """Whether `on_step_end` is about to change it."""
    return _synced_model(trainer) is not None and trainer.state.global_step % trainer.args.ref_model_sync_steps == 0


def note_sync(trainer: Any) -> None:
    """The callback writes through `.data`, which leaves the version counters as they were."""
    torch.autograd.graph.increment_version(list(trainer.ref_model.parameters()))


def _synced_model(trainer: Any) -> nn.Module | None:
    return getattr(trainer, "ref_model", None) if getattr(trainer.args, "sync_ref_model", False) else None
