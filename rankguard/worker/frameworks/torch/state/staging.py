"""A snapshot's way off a GPU: two pinned slabs, one filled on a side stream while the other is emptied."""

import functools
from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import Any

import torch

from rankguard.state.format.device_buffer import DeviceBuffer, Raw
from rankguard.worker.frameworks.torch.state.host_memory import host_view

DEVICE_TYPES = ("cuda",)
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


class _SlabReader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api: Any = torch.get_device_module(device)
        self._stream: Any = None

    def __call__(self, pieces: Iterable[DeviceBytes]) -> Iterator[Raw]:
        api = self._api
        device = self._device
        self._stream = self._stream or api.Stream(device)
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
