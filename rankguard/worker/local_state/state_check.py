"""What a recovery needs to tell whether a stream's `state_dict` has all of its state, and to do without it."""

from collections import deque
from typing import Any

from rankguard.state.format.local_state import LocalState
from rankguard.state.format.tree import ArrayCodec, Packed, unpack
from rankguard.worker.local_state.entries import join_entries, split_entries
from rankguard.worker.local_state.item_digest import item_digest
from rankguard.worker.local_state.stateful import starting_state

_ROUNDS = 2  # of batches from each worker; one sample may come again by chance


class StateCheck:
    """A state that drops a shuffle buffer shows when the last batches are loaded again from the state before them.

    A place is what a loader needs to go on from some position in an epoch.
    """

    def __init__(self, stream: Any, key: str, arrays: ArrayCodec, workers: int = 0) -> None:
        """`stream` is None if only the loader's workers move their copies of it."""
        self.digest = b""  # of the last batches
        self.previous = b""  # the latest place before them
        self._span = _ROUNDS * max(workers, 1)
        self._later: deque[tuple[int, bytes]] = deque()  # places since, with their positions
        self._start = b""
        self._stream_at_start = b""
        self._stream = stream
        self._key = key
        self._arrays = arrays

    def note_start(self, place: LocalState) -> None:
        self.forget_batches()
        self.previous = b""
        self._start = join_entries(place)
        self._stream_at_start = starting_state(self._stream, self._arrays)

    def note_batch(self, batch: object) -> None:
        digest = item_digest(batch, self._arrays)
        self.digest = (self.digest + digest)[-self._span * len(digest) :]

    def note(self, position: int, place: LocalState) -> None:
        self._later.append((position, join_entries(place)))
        while self._later[0][0] <= position - self._span:
            _, self.previous = self._later.popleft()

    def forget_batches(self) -> None:
        self.digest = b""
        self._later.clear()

    def earlier_places(self) -> list[LocalState]:
        return [split_entries(place) for place in (self.previous, self._start) if place]

    def rewind_stream(self) -> None:
        if self._stream_at_start:
            self._stream.load_state_dict(unpack(Packed.from_bytes(self._stream_at_start), self._arrays))

    def save(self, local_state: LocalState) -> None:
        local_state[f"{self._key}/last batches"] = self.digest
        local_state[f"{self._key}/previous place"] = self.previous
        local_state[f"{self._key}/first place"] = self._start
        local_state[f"{self._key}/stream at start"] = self._stream_at_start

    def load(self, local_state: LocalState) -> None:
        self.digest = local_state.get(f"{self._key}/last batches", b"")
        self.previous = local_state.get(f"{self._key}/previous place", b"")
        self._start = local_state.get(f"{self._key}/first place", b"")
        self._stream_at_start = local_state.get(f"{self._key}/stream at start", b"")
