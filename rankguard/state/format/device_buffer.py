"""Bytes that stay in a device's memory until they are read, since a snapshot needs only this rank's share of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

Raw = NDArray[np.uint8]
DeviceReader = Callable[[Iterable[Any]], Iterator[Raw]]


class DeviceBuffer(ABC):
    """It stands in for a Raw as far as its length and slices go. `in_host_memory` reads it."""

    reader: DeviceReader  # reads a run of buffers that share it

    @property
    @abstractmethod
    def address(self) -> int: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, span: slice, /) -> Self: ...

    @abstractmethod
    def fetch(self) -> Raw:
        """A copy that lasts."""


class SharedMemory(ABC):
    """The base of a Raw that views a framework's array in host memory."""

    @abstractmethod
    def has_other_users(self) -> bool:
        """Whether anything but such views can still reach it."""


def address_of(data: Raw | DeviceBuffer) -> int:
    return data.ctypes.data if isinstance(data, np.ndarray) else data.address


def fetched(data: Raw | DeviceBuffer) -> Raw:
    return data if isinstance(data, np.ndarray) else data.fetch()


def in_host_memory(pieces: Sequence[Raw | DeviceBuffer]) -> Iterator[Raw]:
    """The same bytes in the same order, perhaps cut elsewhere. Each chunk holds only until the next is asked for."""
    for reader, run in groupby(pieces, lambda piece: getattr(piece, "reader", None)):
        if reader:
            yield from reader(run)
        else:
            yield from cast(Iterator[Raw], run)
