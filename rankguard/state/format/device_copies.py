"""Keeps copies of state on their device while they fit there, and moves them to the host once it runs out of memory."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from rankguard.state.format.device_buffer import DeviceBuffer, DeviceReader, fetched

SPARE_SHARE = 0.75  # of the memory that the script has never needed; the rest allows for fragments and for growth


class HasBuffers(Protocol):
    buffers: list[Any]


class _Room:
    """That of one device."""

    def __init__(self) -> None:
        self.copies: weakref.WeakSet[DeviceBuffer] = weakref.WeakSet()
        self.most_held = 0  # since the peak was last looked at
        self._peak = 0
        self._peak_of_script = 0

    def held(self) -> int:
        return sum(map(len, self.copies))

    def fits(self, buffers: list[DeviceBuffer], share: float) -> bool:
        memory = buffers[0].memory()
        held = self.held()
        if memory.peak != self._peak:  # it has our copies in it
            self._peak = memory.peak
            self._peak_of_script = max(self._peak_of_script, memory.peak - self.most_held)
            self.most_held = held
        spare = memory.capacity - max(self._peak_of_script, memory.allocated - held)
        return held + sum(map(len, buffers)) <= share * spare


class DeviceCopies:
    def __init__(self) -> None:
        self._rooms: defaultdict[DeviceReader, _Room] = defaultdict(_Room)
        self._holders: weakref.WeakValueDictionary[int, HasBuffers] = weakref.WeakValueDictionary()
        self._is_short = False

    def bytes_for_host(self, buffers: Iterable[object], share: float = SPARE_SHARE) -> int:
        """How many of their bytes on devices could not be copied there."""
        views: defaultdict[DeviceReader, list[DeviceBuffer]] = defaultdict(list)
        for buffer in filter(_is_view, buffers):
            assert isinstance(buffer, DeviceBuffer)
            views[buffer.reader].append(buffer)
        return sum(
            sum(map(len, members))
            for device, members in views.items()
            if self._is_short or not self._rooms[device].fits(members, share)
        )

    def detach(self, holders: Sequence[HasBuffers], share: float = SPARE_SHARE) -> None:
        """Puts copies in place of their views of a device's memory. One at a time, so each original may be freed."""
        views = [(holder, at) for holder in holders for at, buffer in enumerate(holder.buffers) if _is_view(buffer)]
        if not views:
            return
        fits = not self.bytes_for_host((holder.buffers[index] for holder, index in views), share)
        self._holders.update((id(holder), holder) for holder in holders)
        for holder, index in views:
            view = holder.buffers[index]
            if fits and (copy := view.clone()) is not None:
                copy.is_copy = True
                self._rooms[view.reader].copies.add(copy)
                holder.buffers[index] = copy
            else:
                fits = False
                holder.buffers[index] = view.fetch()
        for room in self._rooms.values():
            room.most_held = max(room.most_held, room.held())

    def move_to_host(self, for_good: bool) -> None:
        """With `for_good`, all later copies go there too."""
        self._is_short |= for_good
        for holder in list(self._holders.values()):
            for index, buffer in enumerate(holder.buffers):
                if not _is_view(buffer):
                    holder.buffers[index] = fetched(buffer)


def _is_view(buffer: object) -> bool:
    return type(buffer) is not np.ndarray and isinstance(buffer, DeviceBuffer) and not buffer.is_copy


device_copies = DeviceCopies()  # of this process
