"""Tells whether a rank waits for NCCL. Its calls return at once, so it may wait in any later line of the script."""

import threading
import time
from typing import Any

from rankguard.worker.frameworks.torch.graphs import Graphs

_STALL_SECONDS = 0.5  # before the first query, and between two


class StreamProbe:
    """For the monitor thread, which must make no CUDA call itself: one can block while a kernel is stuck."""

    def __init__(self, graphs: Graphs) -> None:
        self.stream: Any = None  # the script's
        self._graphs = graphs
        self._position: object = None
        self._next_query_at = 0.0
        self._busy_at: object = None  # the position at which the stream was last found busy
        self._query: threading.Thread | None = None

    def is_held_up(self, position: object) -> bool:
        """Whether the rank has long been at this position, with unfinished work on its stream."""
        now = time.monotonic()
        if position != self._position:
            self._position = position
            self._next_query_at = now + _STALL_SECONDS
        if self.stream is not None and now >= self._next_query_at and not (self._query and self._query.is_alive()):
            self._next_query_at = now + _STALL_SECONDS
            self._query = threading.Thread(target=self._ask, args=[position], name="rankguard-probe", daemon=True)
            self._query.start()
        return self._busy_at == position

    def _ask(self, position: object) -> None:
        with self._graphs.capture_start:
            try:
                is_busy = not (self._graphs.is_capturing or self.stream.query())
            except RuntimeError:  # the device has failed, which the main thread will see
                is_busy = False
        self._busy_at = position if is_busy else None
