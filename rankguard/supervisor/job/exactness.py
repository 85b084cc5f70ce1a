"""The names of the state that recoveries do not bring back. They are part of the controller state."""

from collections.abc import Iterable

from rankguard.faults.classify import clip
from rankguard.proto import control_pb2 as pb

_MOST_NAMES = 64
_NAME_CHARACTERS = 200


class Exactness:
    def __init__(self) -> None:
        self.always: list[str] = []
        self._this_time: list[str] = []

    def note_for_all_recoveries(self, name: str) -> None:
        self.always = with_names(self.always, [name])

    def note_for_this_recovery(self, names: Iterable[str]) -> None:
        """They hold through any further faults, until training goes on."""
        self._this_time = with_names(self._this_time, names)

    def end_recovery(self) -> list[str]:
        """Returns what it has not brought back."""
        names = with_names(self.always, self._this_time)
        self._this_time = []
        return names

    def as_message(self) -> pb.InexactNames:
        return pb.InexactNames(always=self.always, this_time=self._this_time)

    def inherit(self, saved: pb.InexactNames) -> None:
        self.always = list(saved.always)
        self._this_time = list(saved.this_time)


def with_names(known: Iterable[str], new: Iterable[str]) -> list[str]:
    """Sorted, and bounded in number and length."""
    return sorted({*known, *(clip(name, _NAME_CHARACTERS) for name in new)})[:_MOST_NAMES]
