"""The time limits of `job.phase()` and of callbacks, which the main thread opens and the monitor thread checks."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rankguard.proto.status_page import StatusPage

_EXTRA_SECONDS_IN_COLLECTIVE = 2.0  # such a rank overruns because of another, which should report first
_LONGEST_GAP_SECONDS = 1.0  # between two checks; a longer one means that the process was suspended


@dataclass(eq=False)
class _Limit:
    name: str
    seconds: float
    spent: float = 0.0
    reported: bool = False


class TimeLimits:
    """The status page shows them to the controller, which waits meanwhile, and acts if the monitor thread cannot."""

    def __init__(self, page: StatusPage) -> None:
        self._page = page
        self._open: list[_Limit] = []
        self._checked_at = time.monotonic()

    @contextlib.contextmanager
    def watch(self, name: str, seconds: float) -> Iterator[None]:
        limit = _Limit(name, seconds, spent=-self._gap())  # the next check adds the whole gap
        self._set_open([*self._open, limit])
        try:
            yield
        finally:
            self._set_open([other for other in self._open if other is not limit])

    def clear(self) -> None:
        self._set_open([])

    def new_overruns(self, waits_for_peers: Callable[[], bool]) -> Iterator[str]:
        """A message for each limit that has run out since the last call."""
        gap = self._gap()
        self._checked_at = time.monotonic()
        for limit in self._open:
            limit.spent += gap
            late = limit.spent - limit.seconds
            if not limit.reported and late > 0 and (late > _EXTRA_SECONDS_IN_COLLECTIVE or not waits_for_peers()):
                limit.reported = True
                yield f"{limit.name} took more than its limit of {limit.seconds:g} s"

    def _gap(self) -> float:
        now = time.monotonic()
        if self._page.debugged_process or now < self._page.limits_held_until:
            return 0.0
        return min(now - self._checked_at, _LONGEST_GAP_SECONDS)

    def _set_open(self, limits: list[_Limit]) -> None:
        self._open = limits
        self._page.progressed_at = time.monotonic()
        self._page.phase_changes += 1
        self._page.declared_timeout = math.ceil(max((limit.seconds for limit in limits), default=0))
