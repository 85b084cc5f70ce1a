"""The main thread's side of the monitor under `rankguard run`: it sends reports, and waits for orders."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from rankguard.faults.classify import from_exception
from rankguard.proto import control_pb2 as pb
from rankguard.proto import standby
from rankguard.proto.status_page import StatusPage
from rankguard.proto.worker_context import WorkerContext
from rankguard.worker.comm.agent_link import AgentLink
from rankguard.worker.frameworks.interface import ProcessGroups
from rankguard.worker.injection.drill_plan import DrillPlan
from rankguard.worker.injection.injector import FaultInjector
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.monitor.deferred_signals import DeferredSignals
from rankguard.worker.monitor.stop_protocol import Interrupted
from rankguard.worker.monitor.thread import HandOver, MonitorThread
from rankguard.worker.monitor.time_limits import TimeLimits
from rankguard.worker.monitor.watchdog import Watchdog
from rankguard.worker.phases import Trigger


class SupervisedMonitor(Monitor):
    _link: AgentLink

    def __init__(self, schedule: pb.Schedule) -> None:
        """A standby has no rank, no agent's page and no link until `attach`."""
        super().__init__(-1, StatusPage.unshared())
        self.schedule = schedule
        self._limits = TimeLimits(self.page)
        self._has_stepped = False
        self._group_is_broken: Callable[[], bool] = bool
        self.reword: Callable[[str], str] = str  # of warnings and faults

    def attach(self, context: WorkerContext) -> AgentLink:
        assignment = context.assignment
        self.rank = int(os.environ["RANK"])
        self.page.share(context.page_fd)
        self.page.generation = assignment.generation
        link = AgentLink(context.socket_fd, self.page)
        self.injector = FaultInjector(
            assignment.injections, lambda injection: link.send(injected=injection), DrillPlan.load(self.rank, self.page)
        )
        self._link = link
        self._stop_signals = assignment.stop_signals
        return link

    def start(self, group: ProcessGroups, abort: Callable[[bool], None], hand_over: HandOver) -> None:
        """`abort` makes collectives fail, and `hand_over` leaves this rank's state with the agent."""
        self._group_is_broken = group.is_broken
        watchdog = Watchdog(self, self._link, group, self._limits)
        signals = DeferredSignals(self.page, self._stop_signals)
        self._thread = MonitorThread(self, self._link, group, watchdog, signals, abort, hand_over)
        self._thread.start()

    def close(self) -> None:
        self._thread.close()

    # In the function

    def pass_vote(self, commit_index: int, error: Exception | None) -> None:
        with self._thread.lock:
            if self.stop.try_to_pass(commit_index, has_result=error is None):
                return
        if error:
            self.report_error(error)
        self.await_resolution()
        with self._thread.lock:
            if not self.stop.resolve(commit_index, time.monotonic()):
                raise Interrupted

    def step_committed(self) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            if self.rank == 0:  # the fork server imports these ahead, for replacements
                self._link.send(imported=pb.Modules(names=list(sys.modules)))

    def limit(self, name: str, seconds: float | None) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if seconds is None else self._limits.watch(name, seconds)

    def leave_function(self, trigger: Trigger) -> None:
        """Never returns if the monitor thread has given this process up meanwhile."""
        with self._thread.lock:
            self.phases.fire(trigger)
        self._limits.clear()
        if self.stop.given_up:
            _wait_to_be_ended()

    # Reports

    def report_stage(self, stage: pb.Stage, setup_seconds: float = 0.0) -> None:
        inexact = map(_encodable, self.inexact.end_recovery() if stage == pb.RESUME else ())
        with self._thread.lock:
            if self.stop.reports_stage(stage):
                self._link.send(stage_done=pb.StageDone(stage=stage, setup_seconds=setup_seconds, inexact=inexact))
        self.injector.stage_done(stage)

    def report_error(self, error: BaseException, always: bool = False, sticky: bool = False) -> pb.Fault | None:
        """Returns the fault, if the error counts as one."""
        if not self.stop.reports_error(error, always):
            return None
        fault = from_exception(error, self._group_is_broken)
        fault.step = self.page.step
        fault.sticky |= sticky
        fault.message = self.reword(fault.message)
        self._link.send(fault=fault)
        return fault

    def fail(self, error: Exception) -> NoReturn:
        """Reports an error that this process cannot get over, and waits to be ended."""
        self.report_error(error, always=True, sticky=True)
        _wait_to_be_ended()

    def ask_for_replacement(self) -> NoReturn:
        self._thread.give_up(as_planned=True)
        _wait_to_be_ended()

    def _publish_warning(self, text: str) -> None:
        _await_rank()
        self._link.send(warning=pb.WorkerWarning(text=_encodable(self.reword(text))))

    def _publish_info(self, text: str) -> None:
        _await_rank()
        self._link.send(info=pb.WorkerWarning(text=_encodable(text)))

    def _publish_inexact(self, name: str) -> None:
        self._link.send(inexact=pb.Inexact(name=_encodable(name)))

    # Orders

    def next_order(self) -> pb.Order:
        """An order that the main thread waits for; or a stop, which the monitor thread has acted on already."""
        return self._thread.orders.get()

    def await_order(self, body: str) -> pb.Order:
        """Raises if a stop comes first."""
        order = self.next_order()
        if not order.HasField(body):
            raise Interrupted
        return order

    def ask_agent(self, request: pb.CoordinatorRequest) -> pb.Endpoint:
        """Has the agent start JAX's coordination service."""
        self._link.send(coordinate=request)
        answer = self.await_order("coordinator").coordinator
        if answer.error:
            raise RuntimeError(answer.error)
        return answer.endpoint

    def await_stop(self) -> None:
        """Returns once the controller has ordered the stop, and collectives are aborted."""
        self._thread.stop_seen.wait()
        if not self.stop.aborted:  # the order came during an update
            self._thread.enforce_stop()

    @contextlib.contextmanager
    def awaiting_device(self) -> Iterator[None]:
        """After a stop. If the block takes too long, the monitor thread gives this process up, and it never ends."""
        self.stop.awaits_device_since = time.monotonic()
        try:
            yield
        finally:
            with self._thread.lock:
                self.stop.awaits_device_since = None
        if self.stop.given_up:
            _wait_to_be_ended()

    def await_resolution(self) -> pb.ResolveVote:
        self._thread.vote_resolved.wait()
        assert self.stop.resolution is not None
        return self.stop.resolution

    def end_stop(self) -> None:
        """The old group is gone, so there is nothing left to abort."""
        with self._thread.lock:
            self.stop.reset()
        self._thread.stop_seen.clear()


def _await_rank() -> None:
    if ahead := standby.current():
        ahead.await_rank("has something to report")


def _encodable(text: str) -> str:
    """protobuf refuses lone surrogates, which a key that is a file's name may have."""
    return text.encode(errors="backslashreplace").decode()


def _wait_to_be_ended() -> NoReturn:
    while True:
        threading.Event().wait()
