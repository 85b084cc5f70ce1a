"""The position of a loader that Fabric has set up. It counts its own epochs, and moves batches to the device."""

from collections.abc import Mapping
from typing import Any

from rankguard.state.format.local_state import LOADER_STATE, LocalState
from rankguard.state.format.tree import ArrayCodec
from rankguard.worker.frameworks.torch.fabric import private
from rankguard.worker.frameworks.torch.loader import ResumableDataLoader
from rankguard.worker.local_state.rng import RngSet

_EPOCHS = "/epochs" + LOADER_STATE  # checkpoints store it, and this ending keeps it on another number of ranks


class ResumableFabricLoader(ResumableDataLoader):
    """Its `loader` is the DataLoader inside Fabric's."""

    def __init__(
        self, wrapper: Any, key: str, generators: RngSet, named: Mapping[str, object], arrays: ArrayCodec
    ) -> None:
        super().__init__(private.inner_loader(wrapper), key, generators, named, arrays)
        self._wrapper = wrapper

    @property
    def given(self) -> Any:
        return self._wrapper

    @property
    def carries_state(self) -> bool:
        return True

    def begin_epoch(self, per_step: int) -> None:
        private.begin_epoch(self._wrapper)
        super().begin_epoch(per_step)

    def take(self, epoch: int, count: int) -> list[Any]:
        return [private.to_device(self._wrapper, batch) for batch in super().take(epoch, count)]

    def seek(self, epoch: int) -> None:
        if (self.position or self.start) and not self.exhausted:
            self.set_epoch(epoch)
            self._go_to_start_of_epoch()
            private.begin_epoch(self._wrapper)
            self.reopen()

    def restart_epoch(self) -> None:
        if self.position or self.start:
            self._go_to_start_of_epoch()
        super().restart_epoch()

    def save(self, local_state: LocalState) -> None:
        super().save(local_state)
        local_state[self._key + _EPOCHS] = b"%d" % getattr(self._wrapper, private.EPOCH_COUNT)

    def load(self, local_state: LocalState) -> None:
        super().load(local_state)
        if epochs := local_state.get(self._key + _EPOCHS):
            setattr(self._wrapper, private.EPOCH_COUNT, int(epochs))

    def _go_to_start_of_epoch(self) -> None:
        setattr(self._wrapper, private.EPOCH_COUNT, max(0, getattr(self._wrapper, private.EPOCH_COUNT) - 1))
