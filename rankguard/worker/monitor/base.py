"""What the job's code asks of its supervisor. This base class is the answer when there is none."""

import contextlib
import sys
from collections.abc import Container
from typing import TYPE_CHECKING

from rankguard.proto import control_pb2 as pb
from rankguard.proto.status_page import StatusPage
from rankguard.worker.phases import PhaseMachine, Trigger

if TYPE_CHECKING:
    from rankguard.worker.injection.drill import Drill


class Interrupted(BaseException):
    """Takes the main thread out of the function. Not an Exception, so that `except Exception` lets it by."""


class Monitor:
    stopping = False
    sharing = False  # the main thread waits in job.gather() or job.broadcast()
    drill: "Drill | None" = None
    schedule = pb.Schedule()
    skipped_steps: Container[int] = ()

    def __init__(self, rank: int, page: StatusPage) -> None:
        self.rank = rank
        self.page = page
        self.phases = PhaseMachine(page)
        self.collectives_at_top = 0
        self._advised: set[str] = set()

    def check(self) -> None:
        if self.stopping:
            raise Interrupted

    def check_unaborted(self) -> None:
        """Raises if collectives were aborted, so that the result of one may be garbage."""

    def pass_vote(self, commit_index: int, error: Exception | None) -> None:
        """Returns if the job goes on to this commit index. `error` is what the vote raised."""
        if error:
            raise error
        self.phases.fire(Trigger.PASS)

    def advise(self, text: str) -> None:
        """Warns once."""
        if text not in self._advised:
            self._advised.add(text)
            self._publish_advice(text)

    def reached(self, stage: pb.Stage, setup_seconds: float = 0.0) -> None:
        pass

    def step_begins(self, step: int) -> None:
        pass

    def step_committed(self) -> None:
        pass

    def limit(self, name: str, seconds: float | None) -> contextlib.AbstractContextManager[None]:
        """Overrunning the limit is a fault of this rank."""
        return contextlib.nullcontext()

    def _publish_advice(self, text: str) -> None:
        print(f"rankguard: warning: {text}", file=sys.stderr)
