"""The monitor thread of a supervised worker: takes orders, aborts collectives, and gets the main thread out."""

import contextlib
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from rankguard.errors import PeerFailed
from rankguard.faults.classify import damages_process, from_exception
from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb
from rankguard.proto.status_page import StatusPage
from rankguard.worker.comm.agent_link import AgentLink
from rankguard.worker.frameworks.interface import ProcessGroups
from rankguard.worker.injection.injector import Injector
from rankguard.worker.monitor.base import Interrupted, Monitor
from rankguard.worker.monitor.busy_sampler import BusySampler
from rankguard.worker.monitor.deferred_signals import DeferredSignals
from rankguard.worker.monitor.interrupt import Interrupter
from rankguard.worker.monitor.time_limits import TimeLimits
from rankguard.worker.phases import OnStop, Trigger
from rankguard.worker.step.vote import PeerBadResult
from rankguard.worker.system.stacks import main_frame

# Seconds after a stop order.
_UPDATE_GRACE = 0.1  # before collectives are aborted under an update, which may be about to end
_BRIEF_GRACE = 0.25  # before code that runs at most once is interrupted
_INSIST = 2.0  # before delicate code is
_STUCK = 5.0  # before the process is given up
_STUCK_IN_UPDATE = 60.0

_WATCH_SECONDS = 0.25


class MonitorThread(Monitor):
    def __init__(self, rank: int, page: StatusPage, link: AgentLink, assignment: pb.Assignment) -> None:
        super().__init__(rank, page)
        self._link = link
        self.schedule = assignment.schedule
        self._stop_signals = assignment.stop_signals
        self._injector = Injector(list(assignment.injections), link)
        self._orders: queue.SimpleQueue[pb.Order] = queue.SimpleQueue()
        self._lock = threading.Lock()  # orders a passed commit vote against a stop, and a hand-over against an exit
        self._stop_seen = threading.Event()
        self._settled = threading.Event()
        self._settle = pb.ResolveVote()
        self._stopped_at = self._patience_from = self._watched_at = 0.0
        self._aborted = self._doubting = self._abandoned = self._retired = False
        self._limits = TimeLimits(page)
        self._has_stepped = False

    def start(self, group: ProcessGroups, abort: Callable[[bool], None], hand_over: Callable[[], None]) -> None:
        self._group, self._abort, self._hand_over = group, abort, hand_over
        self._interrupter = Interrupter(self._may_interrupt)
        self._deferred_signals = DeferredSignals(self.page, self._stop_signals)
        self._busy_sampler = BusySampler(self.page, self._may_wait)
        self._thread = threading.Thread(target=self._watch, name="rankguard-sentry", daemon=True)
        self._thread.start()

    # The main thread's side

    def pass_vote(self, commit_index: int, error: Exception | None) -> None:
        with self._lock:
            if not (error or self.stopping):
                self.page.passed = commit_index
                self.phases.fire(Trigger.PASS)
                return
            self._doubting = True
        # This rank has voted, so others may have passed. It keeps its gradients and asks.
        if error:
            self.report(error)
        passed = self.settlement().passed
        with self._lock:
            self._doubting, self._patience_from = False, time.monotonic()
            if passed < commit_index or self._abandoned:
                raise Interrupted
            self.page.passed = commit_index
            self.phases.fire(Trigger.PASS)

    def check_unaborted(self) -> None:
        if self._aborted:
            raise Interrupted

    def reached(self, stage: pb.Stage, setup_seconds: float = 0.0) -> None:
        with self._lock:  # after a stop, the report would carry the next generation's number
            if stage == pb.STOP or not self.stopping:
                self._link.send(stage_done=pb.StageDone(stage=stage, setup_seconds=setup_seconds))
        if self.drill:
            self.drill.stage_ends(stage)

    def report(self, error: BaseException, always: bool = False, sticky: bool = False) -> pb.Fault | None:
        """Returns the fault, if the error is one. After a stop order, errors are mostly its echoes."""
        if isinstance(error, Interrupted | PeerBadResult | PeerFailed):
            return None
        if self.stopping and not always and not damages_process(error):
            return None
        fault = from_exception(error)
        fault.step = self.page.step
        fault.sticky |= sticky
        self._link.send(fault=fault)
        return fault

    def step_begins(self, step: int) -> None:
        self._injector.strike_at(step)
        if self.drill:
            self.drill.step_begins()

    def step_committed(self) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            if not self.rank:
                self._link.send(imported=pb.Modules(names=list(sys.modules)))

    def limit(self, name: str, seconds: float | None) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if seconds is None else self._limits.watch(name, seconds)

    def next_order(self) -> pb.Order:
        """One that the main thread waits for; or Stop, which the monitor thread has acted on already."""
        return self._orders.get()

    def come_out(self, trigger: Trigger) -> None:
        """The main thread has left the function. Never returns if this process was given up meanwhile."""
        with self._lock:
            self.phases.fire(trigger)
        self._limits.clear()
        if self._abandoned:
            wait_to_be_ended()

    def stand_down(self) -> NoReturn:
        """Has this process replaced, and waits for that."""
        self._give_up()
        wait_to_be_ended()

    def ask_agent(self, coordinate: pb.CoordinatorRequest) -> pb.Endpoint:
        self._link.send(coordinate=coordinate)
        if not (order := self.next_order()).HasField("coordinator"):
            raise Interrupted
        if order.coordinator.error:
            raise RuntimeError(order.coordinator.error)
        return order.coordinator.endpoint

    def await_stop(self) -> None:
        """Returns once the controller has ordered the stop, and collectives are aborted."""
        self._stop_seen.wait()
        if not self._aborted:  # it came during an update
            self._sweep()

    def settlement(self) -> pb.ResolveVote:
        self._settled.wait()
        return self._settle

    def rearm(self) -> None:
        """The old group is gone. No Stop can come before this rank has reported Ready."""
        with self._lock:
            self.stopping = self._aborted = False
        self._stop_seen.clear()

    def retire(self) -> None:
        self._retired = True
        self._link.close()
        self._thread.join()
        self._deferred_signals.end()

    def _publish_advice(self, text: str) -> None:
        self._link.send(warning=pb.WorkerWarning(text=text))

    def _may_interrupt(self) -> bool:
        waited = time.monotonic() - self._patience_from
        if self.phases.on_stop is OnStop.INTERRUPT_LATE:
            return self.stopping and waited > _BRIEF_GRACE
        return self.stopping and self.phases.on_stop is OnStop.INTERRUPT

    # The monitor thread

    def _watch(self) -> None:
        try:
            while not self._retired:
                # Sweeps come fast at first, when most stops end, and then leave the cores to the others.
                sweep_pause = min(0.05, max(0.005, time.monotonic() - self._stopped_at))
                self.page.heartbeat += 1
                if order := self._link.receive(sweep_pause if self.stopping else self._busy_sampler.next_pause()):
                    self._obey(order)
                elif self.stopping:
                    self._sweep()
                else:
                    self._busy_sampler.sample()
                    self._watch_work()
                self._check_limits()
                self._deferred_signals.check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # without its monitor thread a rank cannot be stopped, so let it be replaced

    def _obey(self, order: pb.Order) -> None:
        if order.HasField("resolve_vote"):
            self._settle = order.resolve_vote
            self._settled.set()
            return
        if order.HasField("stop"):
            with self._lock:
                self._stopped_at = self._patience_from = time.monotonic()
                self.stopping = True
                self.page.generation = order.generation
            self._link.send(halted=pb.Halted(passed=self.page.passed))
            self._orders.put(order)
            self._sweep()
            self._stop_seen.set()
            return
        if order.HasField("coordinator") and (self.stopping or order.generation != self.page.generation):
            return
        if order.HasField("form"):
            self._settled.clear()  # not at the next stop: a vote may be cut before that order arrives
            self.page.passed, self.page.generation = order.form.commit_index, order.generation
        self._orders.put(order)

    def _sweep(self) -> None:
        waited = time.monotonic() - self._patience_from
        with self._lock:
            if not self.stopping:
                return
            if self._aborted or self.phases.on_stop is not OnStop.WAIT_FOR_UPDATE or waited > _UPDATE_GRACE:
                first, self._aborted = not self._aborted, True
                self._abort(first)
            excused = self._doubting or self._abandoned or self.phases.on_stop is OnStop.NOTHING
            overdue = waited > (_STUCK_IN_UPDATE if self.phases.on_stop is OnStop.WAIT_FOR_UPDATE else _STUCK)
            stuck = not excused and (overdue or self._group.cannot_be_aborted or not self._group.rejoins)
            self._abandoned |= stuck
        if stuck:
            threading.Thread(target=self._give_up, name="rankguard-handover", daemon=True).start()
        elif self._may_interrupt():
            self._interrupter.poke(insist=waited > _INSIST)

    def _give_up(self) -> None:
        """In a thread of its own, so that the beat goes on while a large state is copied."""
        stack = self._interrupter.main_stack()
        try:
            self._hand_over()
        finally:
            self._link.send(stuck=pb.Stuck(stack=stack, as_planned=not self._group.rejoins))

    def _may_wait(self) -> bool:
        return self.sharing or self._group.waits_for_peers(main_frame())

    def _watch_work(self) -> None:
        if time.monotonic() - self._watched_at < _WATCH_SECONDS:
            return
        self._watched_at = time.monotonic()
        if self.page.phase in (pb.STEP, pb.WORK):
            self.page.waiting_in = self.sharing or self._group.awaited(main_frame(), self.collectives_at_top)
        if self.phases.on_stop is not OnStop.NOTHING and (failure := self._group.silent_failure()):
            self._link.send(fault=pb.Fault(kind=FaultKind.COMMUNICATION, step=self.page.step, message=failure))

    def _check_limits(self) -> None:
        def waits_for_peers() -> bool:
            return self.page.phase == pb.VOTE or self._may_wait()

        if self.phases.on_stop is OnStop.NOTHING or not self.stopping:
            for message in self._limits.new_overruns(waits_for_peers):
                stack = self._interrupter.main_stack()
                fault = pb.Fault(kind=FaultKind.HANG, step=self.page.step, message=message, details=stack, sticky=True)
                self._link.send(fault=fault)


def wait_to_be_ended() -> NoReturn:
    while True:
        threading.Event().wait()
