"""Bytes on a GPU, and a snapshot's way off it: two pinned slabs, one filled on a side stream as the other empties."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch

from rankguard.state.format.device_buffer import DeviceBuffer, DeviceMemory, Raw
from rankguard.state.format.tree import SMALL_BYTES
from rankguard.worker.frameworks.torch.state import reductions
from rankguard.worker.frameworks.torch.state.device_reads import device_reads
from rankguard.worker.frameworks.torch.state.host_memory import host_view
from rankguard.worker.frameworks.torch.state.readback import copy_to_host

_STREAM_PRIORITY = -2  # NCCL's streams have 0 or the highest, and those of fully_shard have -1
_SLABS = 2
SLAB_BYTES = 16 << 20  # torch rounds pinned blocks up to a power of two, and keeps them


class DeviceBytes(DeviceBuffer):
    def __init__(self, flat: torch.Tensor) -> None:
        self.flat = flat
        self.reader = _reader_for(flat.device)

    @property
    def address(self) -> int:
        return self.flat.data_ptr()

    def __len__(self) -> int:
        return self.flat.numel()

    def __getitem__(self, span: slice, /) -> "DeviceBytes":
        return self if span == slice(None) else DeviceBytes(self.flat[span])

    def fetch(self) -> Raw:
        return host_view(self.flat.to("cpu", copy=True))

    def clone(self) -> "DeviceBytes | None":
        try:
            return DeviceBytes(self.flat.clone())
        except torch.OutOfMemoryError:
            return None

    def adopted(self, layout: torch.Tensor) -> torch.Tensor | None:
        """A tensor like `layout`, which views these bytes, that owns them. None unless they are a whole storage."""
        storage = self.flat.untyped_storage()
        if storage.nbytes() != len(self):
            return None
        self.is_copy = False
        return layout.new_empty(0).set_(storage, 0, layout.shape, layout.stride())

    def memory(self) -> DeviceMemory:
        device = self.flat.device
        api = torch.get_device_module(device)
        free, _ = api.mem_get_info(device)
        stats = api.memory_stats(device)
        capacity = free + stats["reserved_bytes.all.current"]
        return DeviceMemory(capacity, stats["allocated_bytes.all.current"], stats["allocated_bytes.all.peak"])

    @classmethod
    def fetch_all(cls, buffers: Sequence["DeviceBytes"]) -> list[Raw]:
        small = iter(device_reads.read_tensors([buffer.flat for buffer in buffers if len(buffer) <= SMALL_BYTES]))
        return [
            np.frombuffer(bytearray(next(small)), np.uint8) if len(buffer) <= SMALL_BYTES else buffer.fetch()
            for buffer in buffers
        ]

    @classmethod
    def row_sums(cls, buffers: Sequence["DeviceBytes"]) -> list[bytes]:
        return copy_to_host(reductions.row_sums([buffer.flat for buffer in buffers]))

    @classmethod
    def largest_magnitudes(cls, buffers: Sequence["DeviceBytes"], width: int) -> list[int]:
        largest = reductions.largest_magnitudes([buffer.flat for buffer in buffers], width)
        (data,) = copy_to_host([largest.view(torch.uint8)])
        return memoryview(data).cast("q").tolist()


def side_stream(device: torch.device) -> Any:
    """torch hands the same 32 streams of each priority out in turn, so another priority's may hold a stuck kernel."""
    with torch.accelerator.device_index(device.index):
        return torch.get_device_module(device).Stream(priority=_STREAM_PRIORITY)


class _SlabReader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api: Any = torch.get_device_module(device)
        self._stream: Any = None

    def __call__(self, pieces: Iterable[DeviceBytes]) -> Iterator[Raw]:
        api = self._api
        device = self._device
        self._stream = self._stream or side_stream(device)
        stream = self._stream
        stream.wait_stream(api.current_stream(device))
        # If the reading is broken off, torch's allocator holds a slab back until the copies into it have ended.
        pinned = device.type != "cpu"
        slabs = [torch.empty(SLAB_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned) for _ in range(_SLABS)]
        under_way: list[tuple[Any, torch.Tensor]] = []
        for slab, load in zip(cycle(slabs), _slab_loads(pieces)):
            filled = 0
            arrival = api.Event()
            with api.stream(stream):
                for part in load:
                    slab[filled : filled + len(part)].copy_(part, non_blocking=True)
                    filled += len(part)
            arrival.record(stream)
            under_way.append((arrival, slab[:filled]))
            if len(under_way) == len(slabs):
                yield _arrived(*under_way.pop(0))
        yield from (_arrived(*last) for last in under_way)


_reader_for = functools.cache(_SlabReader)


def _slab_loads(pieces: Iterable[DeviceBytes]) -> Iterator[list[torch.Tensor]]:
    load: list[torch.Tensor] = []
    room = SLAB_BYTES
    for piece in pieces:
        rest = piece.flat
        while len(rest) >= room:
            yield [*load, rest[:room]]
            load = []
            rest = rest[room:]
            room = SLAB_BYTES
        if len(rest):
            load.append(rest)
            room -= len(rest)
    if load:
        yield load


def _arrived(arrival: Any, chunk: torch.Tensor) -> Raw:
    arrival.synchronize()
    return chunk.numpy()
