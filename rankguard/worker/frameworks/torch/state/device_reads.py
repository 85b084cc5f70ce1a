"""Serves a step's reads of small things on a device from one copy to the host, which is made at the vote.

A *reading* is a stretch in which rankguard reads state, and the script does not run. Its first read that needs the
device fetches all that recent readings have read. After the update, the host is not to wait for the device. So a
reading there assumes that bytes are as before, unless their tensor's version counter has moved, or they were seen to
change at that place without it. It gathers those bytes on the device, and the next copy shows whether it was right.
"""

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import torch

from rankguard.worker.frameworks.interface import Reading
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.readback import copy_to_host

Extract = Callable[[torch.Tensor], torch.Tensor]  # from a tensor of bytes, the bytes that are to be read

_EXACT_READINGS = 3  # the first ones at each place, which learn what changes there
_RECENT_READINGS = 12
_HELD_BYTES = 1 << 20  # a larger storage is not kept alive


def whole(flat: torch.Tensor) -> torch.Tensor:
    return flat


class Watch:
    """Follows some bytes of one storage."""

    def __init__(self, flat: torch.Tensor, extract: Extract, is_of_item: bool) -> None:
        storage = flat.untyped_storage()
        self.storage = weakref.ref(storage)
        self.device = flat.device
        self.is_of_item = is_of_item  # of shared state, which an update is expected to change
        self.uncounted_writes = 0
        self.changes_at: set[Hashable] = set()  # the places that follow such writes
        self.newest: _Observation | None = None
        self.known: _Observation | None = None  # the newest whose bytes have arrived
        self.fetched = b""
        self.fetch_number = -1
        self._start = int(flat.storage_offset())
        self._size = flat.numel()
        self._extract = extract
        self._held = flat if storage.nbytes() <= _HELD_BYTES else None

    def on_device(self) -> torch.Tensor | None:
        """None if the memory has been freed, as fully_shard does with a storage that lives on."""
        storage = self.storage()
        if storage is None or storage.nbytes() < self._start + self._size:
            return None
        try:
            storage.data_ptr()
        except RuntimeError:  # it was a result of a compiled CUDA graph, which has run again
            return None
        if self._held is not None:
            return self._extract(self._held)
        flat = torch.empty(0, dtype=torch.uint8, device=self.device)
        return self._extract(flat.set_(storage, self._start, (self._size,), (1,)))


@dataclass(slots=True)
class _Observation:
    version: int
    reading: Reading | None
    reading_number: int
    data: bytes | None = None


class Sample:
    """Equals another of the same bytes unless an uncounted write has been seen between the two."""

    __slots__ = ("_observation", "_watch", "_writes")

    def __init__(self, watch: Watch) -> None:
        assert watch.newest
        self._watch = watch
        self._writes = watch.uncounted_writes
        self._observation = watch.newest

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sample):
            return False
        if self._watch is other._watch:
            return self._writes == other._writes
        if self._observation.data is None or other._observation.data is None:  # a state_dict() has made copies, say
            device_reads.fetch()
        return self._observation.data == other._observation.data


class DeviceReads:
    def __init__(self) -> None:
        self.is_in_use = False  # a tensor on a device has been watched
        self._watches: weakref.WeakValueDictionary[Hashable, Watch] = weakref.WeakValueDictionary()
        self._reading: Reading | None = None
        self._thread = 0
        self._is_exact = False
        self._is_provisional = False
        self._reading_number = 0
        self._fetch_number = 0
        self._first_fetch = 0  # the number that this reading's first has, or will have
        self._last_first_fetch = 0  # bytes from an earlier copy than this one may be known to be stale
        self._readings_at: Counter[Hashable] = Counter()
        self._recent: dict[Watch, int] = {}  # with the number of the last reading that has read it
        self._assumed: list[tuple[Watch, _Observation, torch.Tensor]] = []  # in this reading
        self._unverified: list[tuple[torch.Tensor, list[tuple[Watch, _Observation, int]]]] = []  # gathered, with sizes
        self._has_assumed = False  # since the last copy
        self._has_missed_write = False

    # Readings

    @property
    def reading(self) -> Reading | None:
        """The monitor thread is in none."""
        return self._reading if self._reading and self._thread == threading.get_ident() else None

    def begin(self, reading: Reading) -> None:
        self._reading = reading
        self._thread = threading.get_ident()
        self._reading_number += 1
        self._first_fetch = self._fetch_number + 1
        self._readings_at[reading.place] += 1
        self._is_exact = reading.is_exact or self._readings_at[reading.place] <= _EXACT_READINGS
        self._is_provisional = reading.is_provisional and not self._is_exact

    def end(self) -> None:
        self._reading = None
        if self._recent:
            self._gather_assumed()
            oldest = self._reading_number - _RECENT_READINGS
            self._recent = {watch: number for watch, number in self._recent.items() if number > oldest}

    @property
    def may_be_stale(self) -> bool:
        """Whether what is read now is read again before it is saved. That is alike on all ranks."""
        return self._is_provisional and self.reading is not None

    def take_missed_write(self) -> bool:
        """Whether a reading since the last call has assumed wrongly."""
        if self._has_assumed:
            self.fetch()
        has_missed_write = self._has_missed_write
        self._has_missed_write = False
        return has_missed_write

    def start_over(self) -> None:
        """The state is being restored, and samples must go on showing what has changed until now."""
        if self._assumed or self._unverified:
            self.fetch()
        self.forget()

    def forget(self) -> None:
        self._reading = None
        self._readings_at.clear()
        self._recent = {}
        self._assumed = []
        self._unverified = []
        self._has_assumed = False
        self._has_missed_write = False

    # Reads

    def watch(self, flat: torch.Tensor, extract: Extract = whole, is_of_item: bool = False) -> Watch:
        """`flat` is a contiguous tensor of bytes."""
        self.is_in_use = True
        storage = flat.untyped_storage()
        key = (id(storage), flat.storage_offset(), flat.numel(), extract, is_of_item)
        watch = self._watches.get(key)
        if watch is None or watch.storage() is not storage:
            watch = Watch(flat, extract, is_of_item)
            self._watches[key] = watch
        return watch

    def expect(self, watches: Iterable[Watch]) -> None:
        """This reading is going to read them, so they come with its first copy."""
        if self.reading:
            self._recent.update(dict.fromkeys(watches, self._reading_number))

    def has_at_hand(self, watch: Watch) -> bool:
        """Whether a read of it adds no copy to a step."""
        return not self.reading or watch.fetch_number >= self._first_fetch

    def read(self, watches: Sequence[Watch], versions: Sequence[int], may_be_stale: bool = False) -> list[bytes]:
        """`versions` are the counters of their tensors. `may_be_stale` is for a caller that reads at each save."""
        if may_be_stale and self.may_be_stale:
            assert self._reading
            known = [watch.known.data for watch in watches if watch.known and watch.known.data is not None]
            if len(known) == len(watches):
                for watch in watches:
                    if self._reading.place in watch.changes_at:
                        watch.fetch_number = -1  # so that the next reading assumes nothing
                return known
        self._observe(watches, versions, all(map(self._may_assume, watches, versions)))
        return [watch.fetched for watch in watches]

    def read_tensors(self, flats: Sequence[torch.Tensor], may_be_stale: bool = False) -> list[bytes]:
        if not (self.reading and flats):
            return copy_to_host(flats)
        return self.read(list(map(self.watch, flats)), private.version_counters(flats), may_be_stale)

    def sample(self, watches: Sequence[Watch], versions: Sequence[int]) -> list[Sample]:
        """For a caller that compares the counters itself."""
        wanted = watches
        if reading := self.reading:
            self.expect(watches)
            for watch, version in zip(watches, versions, strict=True):
                if watch.newest is None:  # there is nothing to compare it with yet
                    self._add_observation(watch, version, is_assumed=True)
            is_new = [bool(watch.newest and watch.newest.reading_number != self._reading_number) for watch in watches]
            wanted = list(compress(watches, is_new))
            versions = list(compress(versions, is_new))
        if wanted:
            self._observe(wanted, versions, not any(reading and reading.place in watch.changes_at for watch in wanted))
        return list(map(Sample, watches))

    def fetch(self, wanted: Iterable[Watch] = ()) -> None:
        """One copy from each device. In a reading it brings all that the reading may come to read."""
        if self.reading:
            self._is_exact = True
            wanted = [watch for watch in self._recent if watch.fetch_number < self._first_fetch]
        self._gather_assumed()
        current = [(watch, flat) for watch in wanted if (flat := watch.on_device()) is not None]
        unverified = self._unverified
        arrived = copy_to_host([*(gathered for gathered, _ in unverified), *(flat for _, flat in current)])
        for (_, observations), data in zip(unverified, arrived, strict=False):
            start = 0
            for watch, observation, size in observations:
                self._note(watch, observation, data[start : start + size], is_late=True)
                start += size
        self._unverified = []
        self._has_assumed = False
        self._fetch_number += 1
        self._last_first_fetch = self._first_fetch if self.reading else self._fetch_number
        for (watch, _), data in zip(current, arrived[len(unverified) :], strict=True):
            watch.fetched = data
            watch.fetch_number = self._fetch_number

    def _may_assume(self, watch: Watch, version: int) -> bool:
        known = watch.known
        if not (self._reading and known and known.version == version and known.data == watch.fetched):
            return False
        return watch.fetch_number >= self._last_first_fetch and self._reading.place not in watch.changes_at

    def _observe(self, watches: Sequence[Watch], versions: Sequence[int], may_assume: bool) -> None:
        reading = self.reading
        self.expect(watches)
        assumes = reading is not None and may_assume and not self._is_exact
        if not (assumes or (reading and all(watch.fetch_number >= self._first_fetch for watch in watches))):
            self.fetch(watches)
        self._has_assumed |= assumes
        for watch, version in zip(watches, versions, strict=True):
            if not (reading and watch.newest and watch.newest.reading_number == self._reading_number):
                self._add_observation(watch, version, assumes)

    def _add_observation(self, watch: Watch, version: int, is_assumed: bool) -> None:
        reading = self.reading
        observation = _Observation(version, reading, self._reading_number if reading else 0)
        watch.newest = observation
        if not is_assumed:
            self._note(watch, observation, watch.fetched, is_late=False)
        elif (flat := watch.on_device()) is not None:
            self._assumed.append((watch, observation, flat))

    def _gather_assumed(self) -> None:
        by_device = defaultdict(list)
        for assumed in self._assumed:
            by_device[assumed[0].device].append(assumed)
        for members in by_device.values():
            gathered = torch.cat([flat for _, _, flat in members])
            self._unverified.append((gathered, [(watch, seen, flat.numel()) for watch, seen, flat in members]))
        self._assumed = []

    def _note(self, watch: Watch, observation: _Observation, data: bytes, is_late: bool) -> None:
        if observation.data is not None:  # a stop has interrupted the fetch that noted it
            return
        known = watch.known
        reading = observation.reading
        is_excused = is_late and watch.is_of_item and reading is not None and reading.follows_update
        if known and known.version == observation.version and known.data != data and not is_excused:
            self._has_missed_write |= is_late
            watch.uncounted_writes += 1
            if reading and not watch.is_of_item:
                watch.changes_at.add(reading.place)
        observation.data = data
        watch.known = observation


device_reads = DeviceReads()  # of this process
