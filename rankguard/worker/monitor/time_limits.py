"""Time limits on stretches of the main thread's work, which the monitor thread checks."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rankguard.proto.status_page import StatusPage

_WAITER_ALLOWANCE = 2.0  # a rank in a collective overruns because of another, which should report first


_LONGEST_GAP_SECONDS = 1.0  # between two checks; a longer one means that the process was suspended


@dataclass(eq=False)
class _Limit:
    name: str
    seconds: float
    spent: float = 0.0
    overrun: bool = False


class TimeLimits:
    """The page shows them to the controller, which is patient meanwhile, and acts if this thread cannot."""

    def __init__(self, page: StatusPage) -> None:
        self._page = page
        self._open: list[_Limit] = []
        self._checked = time.monotonic()

    @contextlib.contextmanager
    def watch(self, name: str, seconds: float) -> Iterator[None]:
        self._show([*self._open, limit := _Limit(name, seconds, spent=-self._gap())])
        try:
            yield
        finally:
            self._show([other for other in self._open if other is not limit])

    def clear(self) -> None:
        self._show([])

    def new_overruns(self, waits_for_peers: Callable[[], bool]) -> Iterator[str]:
        gap, self._checked = self._gap(), time.monotonic()
        for limit in self._open:
            limit.spent += gap
            late = limit.spent - limit.seconds
            if not limit.overrun and late > 0 and (late > _WAITER_ALLOWANCE or not waits_for_peers()):
                limit.overrun = True
                yield f"{limit.name} took more than its limit of {limit.seconds:g} s"

    def _gap(self) -> float:
        return min(time.monotonic() - self._checked, _LONGEST_GAP_SECONDS)

    def _show(self, limits: list[_Limit]) -> None:
        self._open = limits
        self._page.phase_changes += 1
        self._page.declared_timeout = math.ceil(max((limit.seconds for limit in limits), default=0))
