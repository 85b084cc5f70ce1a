"""What the step's code asks of the monitor. This base class serves a job that runs without `rankguard run`."""

import contextlib
import sys
from collections.abc import Container

from rankguard.proto import control_pb2 as pb
from rankguard.proto.status_page import StatusPage
from rankguard.worker.injection.injector import FaultInjector
from rankguard.worker.monitor.exactness import InexactNames
from rankguard.worker.monitor.stop_protocol import Interrupted, StopProtocol
from rankguard.worker.phases import PhaseMachine, Trigger


class Monitor:
    def __init__(self, rank: int, page: StatusPage) -> None:
        self.rank = rank
        self.generation = 0  # the last that this rank has joined; the page has that of the last order
        self.page = page
        self.phases = PhaseMachine(page)
        self.stop = StopProtocol(page, self.phases)
        self.injector = FaultInjector()
        self.schedule = pb.Schedule()
        self.skipped_steps: Container[int] = ()
        self.in_object_collective = False  # the main thread waits in job.gather() or job.broadcast()
        self.collectives_before_step = 0
        self.inexact = InexactNames(self.phases)
        self._advised: set[str] = set()
        self._informed: set[str] = set()

    def check(self) -> None:
        """Raises if a stop order has come."""
        if self.stop.stopping:
            raise Interrupted

    def check_unaborted(self) -> None:
        """Raises if collectives were aborted, so that the result of one may be garbage."""
        if self.stop.aborted:
            raise Interrupted

    def pass_vote(self, commit_index: int, error: Exception | None) -> None:
        """Returns if the job goes on to this commit index. `error` is what the vote's exchange has raised."""
        if error:
            raise error
        self.phases.fire(Trigger.PASS)

    def advise(self, text: str) -> None:
        """Warns the user, once for each text."""
        if text not in self._advised:
            self._advised.add(text)
            self._publish_warning(text)

    def inform(self, text: str) -> None:
        """Tells the user something that is no cause for worry, once for each text."""
        if text not in self._informed:
            self._informed.add(text)
            self._publish_info(text)

    def note_inexact(self, name: str, why: str) -> None:
        """From now on, recoveries are not exact."""
        self.count_as_inexact(name)
        self.advise(f"a recovery cannot bring back {name!r}: {why}")

    def count_as_inexact(self, name: str) -> None:
        """The same, where the user has been told why."""
        if name not in self.inexact:
            self._publish_inexact(name)
            self.inexact.add(name)

    def report_stage(self, stage: pb.Stage, setup_seconds: float = 0.0) -> None:
        """A stage of a recovery is done."""

    def step_committed(self) -> None:
        """Called after each step's commit."""

    def limit(self, name: str, seconds: float | None) -> contextlib.AbstractContextManager[None]:
        """Overrunning the limit is a fault of this rank."""
        return contextlib.nullcontext()

    def _publish_warning(self, text: str) -> None:
        print(f"rankguard: warning: {text}", file=sys.stderr)

    def _publish_info(self, text: str) -> None:
        if self.rank == 0:
            print(f"rankguard: {text}", file=sys.stderr)

    def _publish_inexact(self, name: str) -> None:
        """With no launcher there are no recoveries."""
