"""All use of Accelerate's private API. Nothing here imports the library, which a script may not have."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rankguard.common.replacing import replacing

_SINGLETONS = ("PartialState", "AcceleratorState", "GradientState")
_PREPARED = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")
_ACCELERATOR_FIELDS = ("step", "flag_tensor", "scaler")
_LOADER_FIELDS = ("base_dataloader", "iteration")


def _class(module: str, name: str) -> Any:
    """No type is a subclass of the result if the script has not imported Accelerate."""
    return getattr(sys.modules.get(f"accelerate.{module}"), name, ())


def accelerator_class() -> Any:
    return _class("accelerator", "Accelerator")


def is_prepared_loader(value: object) -> bool:
    """By its type, since its `__class__` is that of the loader inside it."""
    return issubclass(type(value), _class("data_loader", "DataLoaderAdapter"))


def is_prepared_optimizer(value: object) -> bool:
    return issubclass(type(value), _class("optimizer", "AcceleratedOptimizer"))


def reads_ahead(loader: object) -> bool:
    """Whether it iterates as those that prepare() gives."""
    kinds = (_class("data_loader", "DataLoaderShard"), _class("data_loader", "DataLoaderDispatcher"))
    return any(kind and getattr(type(loader), "__iter__", None) is kind.__iter__ for kind in kinds)


def dispatches(loader: object) -> bool:
    return issubclass(type(loader), _class("data_loader", "DataLoaderDispatcher"))


def reads_per_batch(loader: Any) -> int:
    """How many batches of its inner loader this rank reads for each that it yields."""
    if not dispatches(loader):
        return 1
    if loader.state.process_index:
        return 0
    return 1 if loader.split_batches or loader.submesh_tp else int(loader.state.num_processes)


def pads_from_first_batch(loader: Any) -> bool:
    """Then its first call of `slice_fn` in an epoch cuts the samples for that."""
    return dispatches(loader) and not loader._drop_last


def reseeded_generator(loader: Any) -> object:
    """That of a SeedableRandomSampler, which makes it late and seeds it for each epoch. Otherwise None."""
    sampler = loader.get_sampler()
    is_seedable = isinstance(sampler, _class("data_loader", "SeedableRandomSampler"))
    return sampler.generator if is_seedable and sampler.generator is not loader.generator else None


def drop_early_iterator(inner: Any) -> bool:
    """prepare() asks a StatefulDataLoader for its state, which opens it. Returns whether it was still open."""
    if not vars(inner).get("_initial_iter_for_state_dict"):
        return False
    inner.load_state_dict({})
    return True


@contextlib.contextmanager
def reading_from(loader: Any, open_source: Callable[[], Iterator[Any]]) -> Iterator[None]:
    """It calls its inner loader's __iter__ by name, so an attribute takes the method's place."""
    with replacing(loader.base_dataloader, __iter__=open_source):
        yield


def changing_fields(value: object) -> dict[str, Any] | None:
    """What training changes in an Accelerator or in a prepared loader. None for any other value."""
    is_accelerator = issubclass(type(value), accelerator_class())
    if not (is_accelerator or is_prepared_loader(value)):
        return None
    fields = {name: vars(value).get(name) for name in (_ACCELERATOR_FIELDS if is_accelerator else _LOADER_FIELDS)}
    if is_accelerator:  # a script may assign gradient_accumulation_steps, which is kept in this dict
        fields["accumulation"] = singletons()["GradientState"].get("plugin_kwargs")
    return fields


def singletons() -> dict[str, dict[str, Any]]:
    """The attributes that all instances of each class share. They are empty until the first is made."""
    return {name: getattr(_class("state", name), "_shared_state", {}) for name in _SINGLETONS}


def gradient_state() -> Any:
    """None until an Accelerator has been made."""
    kind = _class("state", "GradientState")
    return kind() if kind and kind._shared_state else None


def prepared_lists(accelerator: object) -> dict[str, list[Any]]:
    """The attributes that prepare() and register_for_checkpointing() add to."""
    return {name: vars(accelerator)[name] for name in _PREPARED if name in vars(accelerator)}


def map_tensors(function: Callable[[Any], object], batch: object) -> Any:
    return sys.modules["accelerate.utils"].recursively_apply(function, batch)
