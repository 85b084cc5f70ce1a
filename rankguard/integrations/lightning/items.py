"""The model, the optimizers, the schedules and the loss scaler as protected items, and which ranks share them."""

import torch
from torch.nn.parallel import DistributedDataParallel

from rankguard.integrations.lightning.private import Internals
from rankguard.worker import TrainerLoop, per_group, per_rank


def protect_items(loop: TrainerLoop, internals: Internals) -> None:
    trainer = internals.trainer
    model = trainer.strategy.model
    if callback := _unfreezing_callback(internals):
        model = per_group(model, [trainer.global_rank])
        loop.inform(
            f"DDP does not average the gradients of the layers that {callback} unfreezes, so each rank trains its own, "
            "as under torchrun. The model has no replica, and the job goes back to a snapshot when a rank dies"
        )
    items = _numbered("optimizer", [per_rank(each) if is_lbfgs(each) else each for each in trainer.optimizers])
    items |= _numbered("scheduler", [config.scheduler for config in trainer.lr_scheduler_configs])
    if scaler := getattr(trainer.precision_plugin, "scaler", None):
        items["scaler"] = scaler
    loop.protect(model=model, **items)


def is_lbfgs(optimizer: object) -> bool:
    """It runs several passes in a step, and its state has the rank's own loss."""
    return isinstance(optimizer, torch.optim.LBFGS)


def _unfreezing_callback(internals: Internals) -> str | None:
    """Its name, if DDP has wrapped a model that is partly frozen. DDP leaves those parameters out for good."""
    trainer = internals.trainer
    model = trainer.strategy.model
    if not isinstance(model, DistributedDataParallel) or trainer.world_size == 1:
        return None
    if all(parameter.requires_grad for parameter in model.parameters()):
        return None
    callbacks = (each for each in trainer.callbacks if isinstance(each, internals.pl.callbacks.BaseFinetuning))
    return next((type(callback).__name__ for callback in callbacks), None)


def _numbered(name: str, items: list[object]) -> dict[str, object]:
    return {f"{name}_{index}" if index else name: item for index, item in enumerate(items)}
