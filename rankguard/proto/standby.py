"""What rankguard's code in a worker may ask of a standby, which is a process that runs the script with no rank yet."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from rankguard.proto import control_pb2 as pb


class Standby(Protocol):
    assignment: pb.Assignment  # preliminary: it has only what is the same for all of the host's ranks

    def await_rank(self, reason: str = ...) -> None:
        """Returns once this process is a worker like any other. `reason` goes on from "the script", for the log."""

    def when_assigned(self, callback: Callable[[], None]) -> None:
        """The callback runs once, on the main thread, in `await_rank`, through which it may raise.

        If the main thread is elsewhere when the rank comes, a signal handler calls `await_rank` there.
        """

    def unguarded(self) -> AbstractContextManager[None]:
        """In the block, nothing stops this thread, no callback runs, and a rank's variables may be missing."""


# By process id, since a process that the script forks inherits this.
_current: dict[int, Standby] = {}


def current() -> Standby | None:
    """None in any other process, and from the moment at which the callbacks run."""
    return _current.get(os.getpid()) if _current else None


def set_current(standby: Standby | None) -> None:
    _current.clear()
    if standby:
        _current[os.getpid()] = standby
