"""Time limits on stretches of the main thread's work, which the side thread checks."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_WAITER_ALLOWANCE = 2.0  # a rank in a collective overruns because of another, which should report first


@dataclass(eq=False)
class _Limit:
    name: str
    seconds: float
    began: float
    overrun: bool = False


class Limits:
    def __init__(self) -> None:
        self._open: list[_Limit] = []

    @contextlib.contextmanager
    def watch(self, name: str, seconds: float) -> Iterator[None]:
        self._open = [*self._open, limit := _Limit(name, seconds, time.monotonic())]
        try:
            yield
        finally:
            self._open = [other for other in self._open if other is not limit]

    def clear(self) -> None:
        self._open = []

    def any_overrun(self) -> bool:
        return any(limit.overrun for limit in self._open)

    def new_overruns(self, waits_for_peers: Callable[[], bool]) -> Iterator[str]:
        for limit in self._open:
            late = time.monotonic() - limit.began - limit.seconds
            if not limit.overrun and late > 0 and (late > _WAITER_ALLOWANCE or not waits_for_peers()):
                limit.overrun = True
                yield f"{limit.name} took more than its limit of {limit.seconds:g} s"
