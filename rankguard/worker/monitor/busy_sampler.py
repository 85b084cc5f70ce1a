"""Samples whether the main thread works or waits for its peers. In step with each other, ranks differ only in that."""

import random
import threading
from collections.abc import Callable
from pathlib import Path

from rankguard.proto import control_pb2 as pb
from rankguard.proto.status_page import StatusPage

_MEAN_SECONDS = 0.03
_IN_A_STEP = (pb.LOAD, pb.STEP, pb.UPDATE, pb.TAIL)


class BusySampler:
    """Make it in the main thread, and use it from the monitor thread."""

    def __init__(self, page: StatusPage, may_wait: Callable[[], bool]) -> None:
        self._page = page
        self._may_wait = may_wait
        self._status = Path(f"/proc/self/task/{threading.get_native_id()}/stat")
        self._jitter = random.Random()  # or the samples could keep time with the steps

    def next_pause(self) -> float:
        return self._jitter.uniform(0.5, 1.5) * _MEAN_SECONDS

    def sample(self) -> None:
        page = self._page
        if page.phase == pb.VOTE and page.vote_kind in (pb.APPLY_STEP, pb.SKIP_STEP):
            page.samples += 1
        elif page.phase in _IN_A_STEP and not page.declared_timeout:
            page.samples += 1
            # A backward pass both computes and waits. The kernel knows which.
            page.working_samples += not (
                self._may_wait() and self._status.read_bytes().rpartition(b") ")[2][:1] == b"S"
            )
