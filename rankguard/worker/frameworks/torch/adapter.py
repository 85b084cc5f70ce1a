"""PyTorch behind the worker's framework interface."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from rankguard.worker.frameworks.inspection import Inspector
from rankguard.worker.frameworks.interface import LoaderIterators, Objects, ProcessGroups
from rankguard.worker.frameworks.torch.group import TorchGroup
from rankguard.worker.frameworks.torch.inspection import TorchInspector
from rankguard.worker.frameworks.torch.iterators import DataLoaderIterators
from rankguard.worker.frameworks.torch.loader import ResumableDataLoader, torch_iter
from rankguard.worker.frameworks.torch.rng import any_generator, cuda_generator, torch_generator
from rankguard.worker.frameworks.torch.state.objects import TorchObjects
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.local_state.rng import Rng, RngSet


class TorchAdapter:
    name = "torch"

    def __init__(self, backend: str | None) -> None:
        group = TorchGroup(backend)
        self.group: ProcessGroups = group
        self._device = torch.device(group.device_type)  # with no index, since a standby has no device yet

    def enter(self) -> Objects:
        return TorchObjects(self._device)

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
        # A subclass with an __iter__ of its own may do anything to the batches, so it is replayed.
        if isinstance(loader, DataLoader) and type(loader).__iter__ is torch_iter(type(loader)):
            return ResumableDataLoader(loader, key, generators, named, TensorCodec(self._device))
        return None
