"""All use of Fabric's private API. Nothing here imports the library, which has two names."""

import sys
from typing import Any

_PACKAGES = ("lightning.fabric", "lightning_fabric")
EPOCH_COUNT = "_num_iter_calls"  # an attribute of its loader


def _wrappers_of(loader: object) -> Any:
    """The module that defines the loader's class. None unless it is one that setup_dataloaders() gives."""
    modules = (sys.modules.get(f"{package}.wrappers") for package in _PACKAGES)
    return next((module for module in modules if type(loader) is getattr(module, "_FabricDataLoader", None)), None)


def is_fabric_loader(value: object) -> bool:
    return _wrappers_of(value) is not None


def is_fabric_optimizer(value: object) -> bool:
    kinds = (getattr(sys.modules.get(f"{package}.wrappers"), "_FabricOptimizer", ()) for package in _PACKAGES)
    return issubclass(type(value), tuple(kinds))


def inner_loader(loader: Any) -> Any:
    return loader._dataloader


def begin_epoch(loader: Any) -> None:
    """What it does before it opens its inner loader."""
    _wrappers_of(loader)._set_sampler_epoch(loader._dataloader, loader._num_iter_calls)
    loader._num_iter_calls += 1


def to_device(loader: Any, batch: object) -> Any:
    return batch if loader.device is None else _wrappers_of(loader).move_data_to_device(batch, loader.device)


def changing_fields(value: Any) -> dict[str, Any] | None:
    """What training changes in a Fabric or in one of its loaders. None for any other value."""
    kinds = (getattr(sys.modules.get(package), "Fabric", ()) for package in _PACKAGES)
    if issubclass(type(value), tuple(kinds)):
        return {"scaler": getattr(value.strategy.precision, "scaler", None)}
    return {name: vars(value)[name] for name in ("_dataloader", EPOCH_COUNT)} if is_fabric_loader(value) else None
