"""What a rank knows of the state that a recovery does not bring back."""

import json
from collections.abc import Callable

from rankguard.state.format.local_state import INEXACT, SAVED_RANKS, LocalState
from rankguard.worker.phases import Phase, PhaseMachine


class InexactNames:
    """As a LocalStateOwner, it passes the names on to a launch that resumes from a checkpoint."""

    def __init__(self, phases: PhaseMachine) -> None:
        self._phases = phases
        self._own: set[str] = set()
        self._this_time: set[str] = set()  # other ranks' names, and a checkpoint's
        self._entry = b""
        self._saved_count = 0

    def __contains__(self, name: str) -> bool:
        return name in self._own

    def add(self, name: str) -> None:
        self._own.add(name)

    def agree(self, share: Callable[[bytes], list[bytes]]) -> None:
        """All ranks call it once they have restored their state, since the first to report that speaks for all."""
        for names in share(json.dumps(list(self._own | self._this_time)).encode()):
            self._this_time.update(json.loads(names))

    def end_recovery(self) -> list[str]:
        names = sorted(self._own | self._this_time)
        self._this_time = set()
        return names

    def save(self, local_state: LocalState) -> None:
        # In an update, a new name would count as that update's effect on this rank alone.
        if len(self._own) != self._saved_count and self._phases.current is not Phase.UPDATE:
            self._saved_count = len(self._own)
            self._entry = json.dumps(sorted(self._own)).encode()
        if self._entry:
            local_state[INEXACT] = self._entry

    def load(self, local_state: LocalState) -> None:
        """The script may have been mended since a checkpoint, so its names hold only for the resumption from it."""
        names = self._this_time if SAVED_RANKS in local_state else self._own
        names.update(json.loads(local_state.get(INEXACT, b"[]")))
