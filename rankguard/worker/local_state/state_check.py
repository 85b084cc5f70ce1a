"""What a recovery needs to tell whether a stream's `state_dict` has all of its state, and to do without it."""

from typing import Any

from rankguard.state.format.local_state import LocalState
from rankguard.state.format.tree import ArrayCodec, Packed, unpack
from rankguard.worker.local_state.entries import join_entries, split_entries
from rankguard.worker.local_state.item_digest import item_digest
from rankguard.worker.local_state.stateful import starting_state


class StateCheck:
    """A state that drops a shuffle buffer shows when the last batch is loaded again from the state before it.

    A place is what a loader needs to go on from some position in an epoch.
    """

    def __init__(self, stream: Any, key: str, arrays: ArrayCodec) -> None:
        """`stream` is None if only the loader's workers move their copies of it."""
        self.digest = b""  # of the last batch
        self.previous = b""  # the place that was noted before the latest one
        self.latest = b""
        self._start = b""
        self._stream_at_start = b""
        self._stream = stream
        self._key = key
        self._arrays = arrays

    def note_start(self, place: LocalState) -> None:
        self.digest = b""
        self.previous = b""
        self.latest = b""
        self._start = join_entries(place)
        self._stream_at_start = starting_state(self._stream, self._arrays)

    def note_batch(self, batch: object) -> None:
        self.digest = item_digest(batch, self._arrays)

    def note(self, place: LocalState) -> None:
        self.previous = self.latest
        self.latest = join_entries(place)

    def earlier_places(self) -> list[LocalState]:
        return [split_entries(place) for place in (self.previous, self._start) if place]

    def rewind_stream(self) -> None:
        if self._stream_at_start:
            self._stream.load_state_dict(unpack(Packed.from_bytes(self._stream_at_start), self._arrays))

    def save(self, local_state: LocalState) -> None:
        local_state[f"{self._key}/last batch"] = self.digest
        local_state[f"{self._key}/previous place"] = self.previous
        local_state[f"{self._key}/first place"] = self._start
        local_state[f"{self._key}/stream at start"] = self._stream_at_start

    def load(self, local_state: LocalState) -> None:
        self.digest = local_state.get(f"{self._key}/last batch", b"")
        self.previous = local_state.get(f"{self._key}/previous place", b"")
        self._start = local_state.get(f"{self._key}/first place", b"")
        self._stream_at_start = local_state.get(f"{self._key}/stream at start", b"")
