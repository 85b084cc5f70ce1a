"""A reading of a clock means nothing on another host or after a pause, so only the clock's name is stored."""

import time
from collections.abc import Callable

CLOCKS: dict[str, Callable[[], float]] = {
    "time": time.time,
    "perf_counter": time.perf_counter,
    "time_ns": time.time_ns,
    "perf_counter_ns": time.perf_counter_ns,
}
_OLDEST_READING_SECONDS = 3600


def clock_of(value: object) -> str | None:
    """The clock that a number has lately been read from. On Linux, `monotonic` reads the same as `perf_counter`."""
    if not isinstance(value, int | float) or not value:
        return None
    for name, read in CLOCKS.items():
        per_second = 1e9 if name.endswith("_ns") else 1
        if 0 <= read() - value < _OLDEST_READING_SECONDS * per_second:
            return name
    return None
