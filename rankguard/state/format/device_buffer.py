"""Bytes that stay in a device's memory until they are read. They are hashed, checked and copied where they are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Raw = NDArray[np.uint8]
DeviceReader = Callable[[Iterable[Any]], Iterator[Raw]]
T = TypeVar("T")

DEVICE_TYPES: tuple[str, ...] = ("cuda", "gpu", "tpu")  # as torch and JAX call them


class DeviceMemory(NamedTuple):
    """In bytes, for this process's arrays."""

    capacity: int
    allocated: int
    peak: int


class DeviceBuffer(ABC):
    """It stands in for a Raw as far as its length and slices go. `in_host_memory` reads it."""

    reader: DeviceReader  # reads a run of buffers that share it, as all of one device do
    is_copy = False  # it views none of the script's objects

    @property
    @abstractmethod
    def address(self) -> int: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, span: slice, /) -> Self: ...

    @abstractmethod
    def fetch(self) -> Raw:
        """A copy in host memory that lasts."""

    @abstractmethod
    def clone(self) -> Self | None:
        """A copy on the same device. None if its memory has run out."""

    @abstractmethod
    def memory(self) -> DeviceMemory:
        """Of its device."""

    # Each of these takes buffers of one device, and waits for it once.

    @classmethod
    @abstractmethod
    def fetch_all(cls, buffers: Sequence[Self]) -> list[Raw]: ...

    @classmethod
    @abstractmethod
    def row_sums(cls, buffers: Sequence[Self]) -> list[bytes]:
        """As `hashing.row_sums` gives them."""

    @classmethod
    @abstractmethod
    def largest_magnitudes(cls, buffers: Sequence[Self], width: int) -> list[int]:
        """Of each buffer's words of so many bytes, without their sign bits."""


class SharedMemory(ABC):
    """The base of a Raw that views a framework's array in host memory."""

    @abstractmethod
    def has_other_users(self) -> bool:
        """Whether anything but such views can still reach it."""


def address_of(data: Raw | DeviceBuffer) -> int:
    return data.ctypes.data if isinstance(data, np.ndarray) else data.address


def fetched(data: Raw | DeviceBuffer) -> Raw:
    return data if isinstance(data, np.ndarray) else data.fetch()


def is_device_type(name: str) -> bool:
    return name in DEVICE_TYPES


def by_device(
    buffers: Sequence[Raw | DeviceBuffer], work: Callable[[type[DeviceBuffer], list[Any]], list[T]]
) -> dict[int, T]:
    """By index, the results for those that are on a device. `work` gets the class and the buffers of each device."""
    indices: dict[DeviceReader, dict[int, DeviceBuffer]] = {}
    for index, buffer in enumerate(buffers):
        if not isinstance(buffer, np.ndarray):
            indices.setdefault(buffer.reader, {})[index] = buffer
    results: dict[int, T] = {}
    for of_device in indices.values():
        members = list(of_device.values())
        results.update(zip(of_device, work(type(members[0]), members), strict=True))
    return results


def all_fetched(buffers: Sequence[Raw | DeviceBuffer]) -> list[Raw]:
    results = by_device(buffers, lambda kind, members: kind.fetch_all(members))
    return [results.get(index, cast(Raw, buffer)) for index, buffer in enumerate(buffers)]


def in_host_memory(pieces: Sequence[Raw | DeviceBuffer]) -> Iterator[Raw]:
    """The same bytes in the same order, perhaps cut elsewhere. Each chunk holds only until the next is asked for."""
    for reader, run in groupby(pieces, lambda piece: getattr(piece, "reader", None)):
        if reader:
            yield from reader(run)
        else:
            yield from cast(Iterator[Raw], run)
