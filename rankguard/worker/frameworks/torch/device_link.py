"""Sends bytes from one rank's device to another's, over the world group's NCCL communicator."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.distributed as dist

from rankguard.state.format.device_buffer import Raw, address_of
from rankguard.worker.frameworks.interface import Message
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.staging import DeviceBytes


class NcclLink:
    """All goes as plain bytes, so it does not matter which dtypes NCCL knows.

    Messages go in batches. A single send would make a communicator for its pair of ranks, which takes device memory
    for the rest of the generation, and several communicators at work at once can deadlock.
    """

    def __init__(self, device: torch.device, synchronize: Callable[[], None]) -> None:
        self.device_type = device.type
        self._device = device
        self._synchronize = synchronize

    def holds(self, buffer: Raw) -> bool:
        return _as_tensor(buffer).device == self._device

    def allocate(self, size: int) -> Raw:
        return cast(Raw, self._new_bytes(size))

    def free_bytes(self) -> int:
        memory = self._new_bytes(0).memory()
        return memory.capacity - memory.allocated

    def move(self, messages: Sequence[Message]) -> None:
        torch.get_device_module(self._device).set_device(self._device)  # each thread has its own
        self._synchronize()  # the script's streams may still use these tensors
        world = private.all_groups()[0]
        tensors: dict[tuple[int, int], torch.Tensor] = {}  # what is not on the device goes there once for all peers
        operations = []
        for peer, sends, buffer in messages:
            if (place := (address_of(buffer), len(buffer))) not in tensors:
                tensors[place] = _as_tensor(buffer).to(self._device)
            operation = dist.isend if sends else dist.irecv
            operations.append(dist.P2POp(operation, tensors[place], group=world, group_peer=peer))
        try:
            works = dist.batch_isend_irecv(operations)
        finally:
            private.forget_open_batch(world)
        for work in works:
            work.wait()  # only makes the stream wait
        self._synchronize()

    def _new_bytes(self, size: int) -> DeviceBytes:
        return DeviceBytes(torch.empty(size, dtype=torch.uint8, device=self._device))


def _as_tensor(buffer: Raw | DeviceBytes) -> torch.Tensor:
    return buffer.flat if isinstance(buffer, DeviceBytes) else torch.from_numpy(buffer)
