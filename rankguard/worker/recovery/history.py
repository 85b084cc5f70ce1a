"""The history of a job's loops, as rank-local state: what a later attempt needs to come to the loop that it resumes."""

import json

from rankguard.state.format.local_state import FOLLOWS_DONOR, LocalState
from rankguard.worker.recovery.found_state import FoundState

_INDEX = FOLLOWS_DONOR + "loops"  # checkpoints store it under this name; those of the first release lack it


def has_history(local_state: LocalState) -> bool:
    return _INDEX in local_state


class History:
    """A LocalStateOwner."""

    def __init__(self, found: FoundState) -> None:
        self._found = found
        self._made: dict[str, int] | None = None
        self._index = b""

    def save(self, local_state: LocalState) -> None:
        if self._made != self._found.made_between_loops:
            self._made = dict(self._found.made_between_loops)
            self._index = json.dumps({"made": self._made}).encode()
        local_state[_INDEX] = self._index

    def load(self, local_state: LocalState) -> None:
        if has_history(local_state):
            self._found.made_between_loops.update(json.loads(local_state[_INDEX])["made"])
