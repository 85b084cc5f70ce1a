"""The counts of each enumerate() around a loop of the job, as rank-local state. No variable holds them."""

from array import array
from typing import Any

from rankguard.state.format.local_state import MODES, LocalState
from rankguard.worker.interpreter.private import next_number_of

_ENTRY_NAME = MODES + "enumerate"  # checkpoints store it under this name


class EnumerateCounters:
    def __init__(self) -> None:
        self._counters: list[tuple[Any, Any]] = []  # each with its field, which is valid while it lives

    def follow(self, counters: list[Any]) -> None:
        self._counters = [(counter, next_number_of(counter)) for counter in counters]

    def save(self, local_state: LocalState) -> None:
        if self._counters:
            local_state[_ENTRY_NAME] = array("q", [field.value for _, field in self._counters]).tobytes()

    def load(self, local_state: LocalState) -> None:
        for (_, field), number in zip(self._counters, array("q", local_state.get(_ENTRY_NAME, b"")), strict=False):
            field.value = number
