"""PyTorch behind the worker's framework interface."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from rankguard.errors import UsageError
from rankguard.worker.frameworks.inspection import Inspector
from rankguard.worker.frameworks.interface import LoaderIterators, Objects, ProcessGroups
from rankguard.worker.frameworks.torch.accelerate import private as accelerate
from rankguard.worker.frameworks.torch.accelerate.loader import ResumablePrepared
from rankguard.worker.frameworks.torch.fabric import private as fabric
from rankguard.worker.frameworks.torch.fabric.loader import ResumableFabricLoader
from rankguard.worker.frameworks.torch.group import TorchGroup
from rankguard.worker.frameworks.torch.inspection import TorchInspector
from rankguard.worker.frameworks.torch.iterators import DataLoaderIterators
from rankguard.worker.frameworks.torch.loader import ResumableDataLoader, torch_iter
from rankguard.worker.frameworks.torch.rng import any_generator, cuda_generator, torch_generator
from rankguard.worker.frameworks.torch.state.objects import TorchObjects
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.local_state.rng import GLOBAL, Rng, RngSet, find_generators


class TorchAdapter:
    name = "torch"

    def __init__(self, backend: str | None) -> None:
        group = TorchGroup(backend)
        self.group: ProcessGroups = group
        self._graphs = group.graphs
        self._device = torch.device(group.device_type)  # with no index, since a standby has no device yet

    def enter(self) -> Objects:
        return TorchObjects(self._device, self._graphs.exist)

    def inspector(self, objects: TorchObjects) -> Inspector:
        return TorchInspector(objects)

    def global_generators(self) -> dict[str, Rng]:
        generators = {"torch": torch_generator(torch.default_generator)}
        if torch.cuda.is_available():
            generators["torch.cuda"] = cuda_generator()
        return generators

    def generator(self, value: object) -> Rng | None:
        return any_generator(value)

    def iterators(self, generators: RngSet) -> LoaderIterators:
        return DataLoaderIterators(generators, TensorCodec(self._device))

    def resumable(
        self, loader: Any, key: str, generators: RngSet, named: Mapping[str, object]
    ) -> ResumableLoader | None:
        arrays = TensorCodec(self._device)
        if accelerate.reads_ahead(loader):
            base = loader.base_dataloader
            generators = _with_generators_of(base, key, generators, but=accelerate.reseeded_generator(loader))
            return ResumablePrepared(loader, key, ResumableDataLoader(base, key, generators, named, arrays), arrays)
        if accelerate.is_prepared_loader(loader):
            raise UsageError(
                f"job.batches() cannot keep the position of a {type(loader).__name__}, which iterates in a way of its "
                "own. Pass the loader that accelerator.prepare() gives; a recovery skips its finished batches"
            )
        if fabric.is_fabric_loader(loader) and _is_plain(fabric.inner_loader(loader)):
            generators = _with_generators_of(fabric.inner_loader(loader), key, generators)
            return ResumableFabricLoader(loader, key, generators, named, arrays)
        return ResumableDataLoader(loader, key, generators, named, arrays) if _is_plain(loader) else None


def _is_plain(loader: object) -> bool:
    """A subclass with an __iter__ of its own may do anything to the batches, so it is replayed."""
    return issubclass(type(loader), DataLoader) and type(loader).__iter__ is torch_iter(type(loader))  # type: ignore[attr-defined]


def _with_generators_of(inner: object, key: str, generators: RngSet, but: object = None) -> RngSet:
    """In place of those that were found in its wrapper, whose paths do not tell which are the dataset's."""
    global_ones = {name: generator for name, generator in generators.members.items() if name.startswith(GLOBAL)}
    own = find_generators(inner, key, lambda value: None if value is but else any_generator(value))
    return RngSet(global_ones | own)
