"""The recovery loop of a supervised worker: form the group, enter the function, clean up, and again."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from rankguard.errors import UsageError
from rankguard.proto import control_pb2 as pb
from rankguard.proto import drill_folder
from rankguard.proto.status_page import Page
from rankguard.proto.worker_context import Seat
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.copies import Copy, Handover, holdings
from rankguard.state.memory.files import ArenaLink
from rankguard.state.memory.local_buffers import Slots
from rankguard.worker.attempt import Entry, Process
from rankguard.worker.callbacks import Callback, Hooks, Incident
from rankguard.worker.comm import native
from rankguard.worker.comm.agent_link import Link
from rankguard.worker.comm.peers import Peers, listen_on
from rankguard.worker.frameworks.interface import Framework, Rendezvous
from rankguard.worker.injection.drill import Drill
from rankguard.worker.job import Job
from rankguard.worker.local_state.rng import global_generators
from rankguard.worker.local_state.setup_replay import Milestones
from rankguard.worker.monitor.base import Hold, Interrupted
from rankguard.worker.monitor.thread import Sentry, wait_to_be_ended
from rankguard.worker.recovery import state_transfer
from rankguard.worker.recovery.repair import Source
from rankguard.worker.step.between_steps import Errands, Means

R = TypeVar("R")

_called = threading.Lock()
_GENERATIONS_A_TRIM = 4  # the step after a trim has to fault its pages in again


def run_supervised(
    seat: Seat, load: Callable[[], Framework], callbacks: Sequence[Callback], body: Callable[[Job], R]
) -> R:
    page = Page.mapped(seat.page_fd)
    link = Link(seat.socket_fd, page)
    sentry = Sentry(int(os.environ["RANK"]), page, link, seat.assignment)
    if not _called.acquire(blocking=False):
        _fail(sentry, UsageError("a script may call one resilient function, once; run several loops inside it"))
    page.generation = seat.assignment.generation
    if folder := os.environ.get(drill_folder.VARIABLE):
        sentry.drill = Drill(drill_folder.DrillFolder(Path(folder)), sentry.rank, page)
    try:
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("a resilient function must be called from the main thread")
        runtime = _Runtime(seat, link, sentry, load(), callbacks, body)
    except Exception as error:
        _fail(sentry, error)
    return runtime.run()


def _fail(sentry: Sentry, error: Exception) -> NoReturn:
    """Reports an error that this process cannot get over, and waits to be ended."""
    sentry.report(error, always=True, sticky=True)
    wait_to_be_ended()


class _Runtime(Generic[R]):
    def __init__(
        self,
        seat: Seat,
        link: Link,
        sentry: Sentry,
        framework: Framework,
        callbacks: Sequence[Callback],
        body: Callable[[Job], R],
    ) -> None:
        self._assignment = seat.assignment
        self._link = link
        self._sentry = sentry
        self._group = framework.group
        self._body = body
        self._slots = Slots(seat.slot_fds)
        self._hooks = Hooks(callbacks, sentry)
        generators = global_generators(framework.global_generators())
        milestones = Milestones(generators, self._slots)
        self._process = Process(framework, sentry, self._hooks, generators, milestones, self._slots)
        arena = Arena(ArenaLink(seat.arena_fd).locate)
        self._means = Means(sentry.schedule, sentry, link, arena, self._group, self._hooks, generators, self._slots)
        self._loops_begun = 0
        self._live_mark = 0  # whose state the script's objects have held, untouched, since the last stop
        self._handover = Handover(seat.handover_fd)
        self._kept = self._handover.get()  # out of the script's reach, until live objects hold the state
        self._entry: Entry | None = None
        self._job: Job | None = None
        self._pristine = True

    def run(self) -> R:
        sentry = self._sentry
        sentry.start(self._group, self._abort, lambda: self._handover.put(self._copies()))
        while True:
            order, rendezvous = self._await_form()
            try:
                outcome = self._attempt(order, rendezvous)
            except BaseException as error:
                if sentry.page.dismissed and not sentry.stopping:  # Ctrl-C, or its echo: no order to stop will come
                    raise
                sentry.come_out()
                fault = sentry.report(error)
            else:
                sentry.retire()
                return outcome()
            # The exception is gone here, and with it the frames that held the failed step's tensors.
            try:
                self._clean(distrust=fault is not None and fault.kind == "device")
            except Exception as error:
                _fail(sentry, error)

    def _await_form(self) -> tuple[pb.Order, Rendezvous]:
        listener = listen_on(self._assignment.address)
        self._peers = Peers(self._sentry.rank, self._assignment.address, self._assignment.peer_secret)
        ready = holdings(self._kept, self._slots)
        ready.store_port, ready.peer_port = listener.getsockname()[1], self._peers.port
        ready.pristine, ready.loops_begun = self._pristine, self._loops_begun
        self._link.send(ready=ready)
        while not (order := self._sentry.next_order()).HasField("form"):
            if order.HasField("hand"):
                self._hand_in(order.hand)
        hosts_store = order.form.store_rank == self._sentry.rank
        if not hosts_store:
            listener.close()
        return order, Rendezvous(
            order.form.peers[order.form.store_rank].address,
            order.form.store_port,
            listener if hosts_store else None,
            self._assignment.address,
            os.fsdecode(self._assignment.log_folder),
            self._peers.exchange,
            self._sentry.ask_agent,
            self._sentry.advise,
        )

    def _hand_in(self, hand: pb.Hand) -> None:
        """The job is ending, and the agent saves this copy."""
        self._handover.put([copy.only(hand.parts) for copy in self._kept if copy.mark == hand.mark])
        if hand.user_folder and hand.mark == self._live_mark:
            try:
                step = next(copy.step for copy in self._kept if copy.mark == hand.mark)
                self._hooks.call_about("on_save", "save", step, Path(os.fsdecode(hand.user_folder)))
            except Exception as error:
                self._sentry.advise(f"on_save failed, so the last checkpoint may lack its files: {error!r}")
        self._link.send(handed=pb.Handed())

    def _attempt(self, order: pb.Order, rendezvous: Rendezvous) -> Callable[[], R]:
        """Returns once every rank has come to the function's end. The result ends the call as the function did."""
        sentry, form = self._sentry, order.form
        self._kept = [copy for copy in self._kept if copy.mark <= form.mark and not form.HasField("saved")]
        sentry.page.mark, sentry.page.phase, sentry.skipped_steps = form.mark, pb.SETUP, set(form.skipped_steps)
        self._live_mark = sentry.page.before_update = 0
        sentry.page.warm_steps = -1
        if not form.mark:
            self._slots.forget_marks()
        self._hooks.incident = _incident(form.incident, order.generation) if form.HasField("incident") else None
        sentry.hold = Hold.NONE
        self._peers.connect(order.generation, form.peers)
        self._group.join(rendezvous)
        sentry.reached(pb.REBUILD_GROUP)
        self._hooks.call("on_rebuild_group")
        errands = self._enter(form, order.generation)
        assert self._entry and self._job
        outcome: Callable[[], R]
        try:
            result = self._body(self._job)
            outcome = partial(_identity, result)
        except SystemExit as exit_:
            if exit_.code:
                raise
            outcome = partial(_raise, exit_)
        self._entry.loops.function_returned()
        errands.at_return()
        sentry.page.phase = pb.GATE
        self._link.send(finished=pb.Finished(), generation=order.generation)
        if not sentry.next_order().HasField("release"):
            raise Interrupted
        sentry.come_out()
        self._entry.unhook()
        self._peers.close()
        return outcome

    def _enter(self, form: pb.Form, generation: int) -> Errands:
        source = self._source(form)
        self._sentry.hold, self._pristine = Hold.GATE, False
        self._entry = Entry(self._process, source, self._peers.exchange, self._peers.share, self._release)
        errands = Errands(self._means, form, generation, self._entry.ledger, self._entry.protected)
        self._entry.ledger.run_errands = errands.at_top
        self._job = Job(self._entry, generation)
        self._process.milestones.enter()
        self._sentry.page.step = self._job.step
        self._sentry.hold = Hold.NONE
        self._sentry.check()
        return errands

    def _source(self, form: pb.Form) -> Source | None:
        if form.HasField("saved"):
            return state_transfer.from_saved(form, self._sentry, self._means.arena, self._slots, self._peers)
        if not form.mark:
            return None
        own = next((copy for copy in self._kept if copy.mark == form.mark), None)
        source = state_transfer.from_ranks(form, self._sentry.rank, own, self._slots, self._peers)
        self._kept = [source.copy, *(older for older in self._kept if older.mark < form.mark)]
        return source

    def _abort(self, first: bool) -> None:
        self._peers.abort()
        self._group.abort(first)

    def _release(self) -> None:
        assert self._entry and self._job
        if self._job.step and self._entry.protected.is_empty:
            self._link.send(reached=pb.Reached(stage=pb.REPAIR, unprotected=True), generation=self._job.generation)
        self._kept = []
        self._handover.clear()
        if not self._sentry.page.generation % _GENERATIONS_A_TRIM:
            native.trim_heap()

    def _copies(self) -> list[Copy]:
        is_live = self._entry and not self._entry.repair.pending and self._group.rejoins  # else the device may hang
        return self._entry.ledger.copies() if self._entry and is_live else self._kept

    def _clean(self, distrust: bool) -> None:
        sentry = self._sentry
        sentry.await_stop()
        sentry.reached(pb.STOP)
        sentry.page.phase = pb.RECOVERY
        self._call_back("on_stop")
        if not self._group.rejoins:
            sentry.stand_down()
        self._group.drain()
        self._kept = [] if distrust else self._copies()
        if self._entry:
            self._live_mark = 0 if distrust or self._entry.repair.pending else self._entry.ledger.live_mark
            self._loops_begun = max(self._loops_begun, self._entry.loops.begun)
            self._entry.close()
        if self._job:
            self._job._retire()
        self._entry = self._job = None
        self._group.leave()
        # Objects built outside the function live on, and wrapping them again overwrites them.
        for copy in self._kept:
            copy.detach()
        self._group.finish_leaving()
        self._call_back("on_clean")
        sentry.rearm()
        self._peers.close()

    def _call_back(self, name: str) -> None:
        if self._hooks.callbacks:
            self._hooks.incident = _incident(self._sentry.settlement().incident, self._sentry.page.generation)
            try:
                self._hooks.call(name)
            except BaseException as error:
                self._sentry.report(error, always=True)


def _incident(message: pb.Incident, generation: int) -> Incident:
    return Incident(message.kind, message.rank, message.host, message.step, message.message, generation)


def _identity(value: R) -> R:
    return value


def _raise(error: BaseException) -> NoReturn:
    raise error
