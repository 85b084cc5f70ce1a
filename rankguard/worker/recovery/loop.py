"""The recovery loop of a supervised worker: form the group, enter the function, clean up, and again."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from rankguard.errors import UsageError
from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb
from rankguard.proto import drill_folder
from rankguard.proto.status_page import StatusPage
from rankguard.proto.worker_context import WorkerContext
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.copies import StateCopy, ready_report
from rankguard.state.memory.files import ArenaLink
from rankguard.state.memory.handover import Handover
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.worker.attempt import Attempt, Process
from rankguard.worker.callbacks import Callback, Hooks, Incident
from rankguard.worker.comm.agent_link import AgentLink
from rankguard.worker.comm.peers import Peers, listen_on
from rankguard.worker.frameworks.interface import Framework, GroupRendezvous
from rankguard.worker.injection.drill import Drill
from rankguard.worker.job import Job
from rankguard.worker.local_state.rng import global_generators
from rankguard.worker.local_state.setup_replay import SetupReplay
from rankguard.worker.monitor.base import Interrupted
from rankguard.worker.monitor.thread import MonitorThread, wait_to_be_ended
from rankguard.worker.phases import Trigger
from rankguard.worker.recovery import state_transfer
from rankguard.worker.recovery.repair import Source
from rankguard.worker.step.between_steps import ActionContext, ActionRunner
from rankguard.worker.system import native

R = TypeVar("R")

_called = threading.Lock()
_GENERATIONS_A_TRIM = 4  # the step after a trim has to fault its pages in again


def run_supervised(
    context: WorkerContext, load: Callable[[], Framework], callbacks: Sequence[Callback], body: Callable[[Job], R]
) -> R:
    page = StatusPage.mapped(context.page_fd)
    link = AgentLink(context.socket_fd, page)
    monitor = MonitorThread(int(os.environ["RANK"]), page, link, context.assignment)
    if not _called.acquire(blocking=False):
        _fail(monitor, UsageError("a script may call one resilient function, once; run several loops inside it"))
    page.generation = context.assignment.generation
    if folder := os.environ.get(drill_folder.DRILL_VARIABLE):
        monitor.drill = Drill(drill_folder.DrillFolder(Path(folder)), monitor.rank, page)
    try:
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("a resilient function must be called from the main thread")
        runtime = _RecoveryLoop(context, link, monitor, load(), callbacks, body)
    except Exception as error:
        _fail(monitor, error)
    return runtime.run()


def _fail(monitor: MonitorThread, error: Exception) -> NoReturn:
    """Reports an error that this process cannot get over, and waits to be ended."""
    monitor.report(error, always=True, sticky=True)
    wait_to_be_ended()


class _RecoveryLoop(Generic[R]):
    def __init__(
        self,
        context: WorkerContext,
        link: AgentLink,
        monitor: MonitorThread,
        framework: Framework,
        callbacks: Sequence[Callback],
        body: Callable[[Job], R],
    ) -> None:
        self._assignment = context.assignment
        self._link = link
        self._monitor = monitor
        self._group = framework.group
        self._body = body
        self._local_buffers = LocalBuffers(context.local_buffer_fds)
        self._hooks = Hooks(callbacks, monitor)
        generators = global_generators(framework.global_generators())
        setup_replay = SetupReplay(generators, self._local_buffers)
        self._process = Process(framework, monitor, self._hooks, generators, setup_replay, self._local_buffers)
        arena = Arena(ArenaLink(context.arena_fd).locate)
        self._action_context = ActionContext(
            monitor.schedule, monitor, link, arena, self._group, self._hooks, generators, self._local_buffers
        )
        self._loops_begun = 0
        self._live_commit = 0  # whose state the script's objects have held, untouched, since the last stop
        self._handover = Handover(context.handover_fd)
        self._kept = self._handover.get()  # out of the script's reach, until live objects hold the state
        self._entry: Attempt | None = None
        self._job: Job | None = None
        self._pristine = True

    def run(self) -> R:
        monitor = self._monitor
        monitor.start(self._group, self._abort, lambda: self._handover.put(self._copies()))
        while True:
            order, rendezvous = self._await_form()
            try:
                outcome = self._attempt(order, rendezvous)
            except BaseException as error:
                if monitor.page.terminating and not monitor.stopping:  # Ctrl-C, or its echo: no order to stop will come
                    raise
                monitor.come_out(Trigger.FAIL)
                fault = monitor.report(error)
            else:
                monitor.retire()
                return outcome()
            # The exception is gone here, and with it the frames that held the failed step's tensors.
            try:
                self._clean(distrust=fault is not None and fault.kind == FaultKind.DEVICE)
            except Exception as error:
                _fail(monitor, error)

    def _await_form(self) -> tuple[pb.Order, GroupRendezvous]:
        listener = listen_on(self._assignment.address)
        self._peers = Peers(self._monitor.rank, self._assignment.address, self._assignment.peer_secret)
        ready = ready_report(self._kept, self._local_buffers)
        ready.store_port, ready.peer_port = listener.getsockname()[1], self._peers.port
        ready.pristine, ready.loops_begun = self._pristine, self._loops_begun
        self._link.send(ready=ready)
        while not (order := self._monitor.next_order()).HasField("form"):
            if order.HasField("hand_over"):
                self._hand_in(order.hand_over)
        hosts_store = order.form.store_rank == self._monitor.rank
        if not hosts_store:
            listener.close()
        return order, GroupRendezvous(
            order.form.peers[order.form.store_rank].address,
            order.form.store_port,
            listener if hosts_store else None,
            self._assignment.address,
            os.fsdecode(self._assignment.log_folder),
            self._peers.exchange,
            self._monitor.ask_agent,
            self._monitor.advise,
        )

    def _hand_in(self, hand: pb.HandOver) -> None:
        """The job is ending, and the agent saves this copy."""
        self._handover.put([copy.only(hand.parts) for copy in self._kept if copy.commit_index == hand.commit_index])
        if hand.user_folder and hand.commit_index == self._live_commit:
            try:
                step = next(copy.step for copy in self._kept if copy.commit_index == hand.commit_index)
                self._hooks.call_about("on_save", "save", step, Path(os.fsdecode(hand.user_folder)))
            except Exception as error:
                self._monitor.advise(f"on_save failed, so the last checkpoint may lack its files: {error!r}")
        self._link.send(handed_over=pb.HandedOver())

    def _attempt(self, order: pb.Order, rendezvous: GroupRendezvous) -> Callable[[], R]:
        """Returns once every rank has come to the function's end. The result ends the call as the function did."""
        monitor, form = self._monitor, order.form
        self._kept = [
            copy for copy in self._kept if copy.commit_index <= form.commit_index and not form.HasField("saved")
        ]
        monitor.page.commit_index = form.commit_index
        monitor.skipped_steps = set(form.skipped_steps)
        self._live_commit = monitor.page.before_update = 0
        monitor.page.warm_steps = -1
        if not form.commit_index:
            self._local_buffers.forget_commits()
        self._hooks.incident = _incident(form.incident, order.generation) if form.HasField("incident") else None
        monitor.phases.fire(Trigger.FORM_GROUP)
        self._peers.connect(order.generation, form.peers)
        self._group.join(rendezvous)
        monitor.reached(pb.REBUILD_GROUP)
        self._hooks.call("on_rebuild_group")
        actions = self._enter(form, order.generation)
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
        actions.at_return()
        monitor.phases.fire(Trigger.FINISH)
        self._link.send(finished=pb.Finished(), generation=order.generation)
        if not monitor.next_order().HasField("release"):
            raise Interrupted
        monitor.come_out(Trigger.DONE)
        self._entry.unhook()
        self._peers.close()
        return outcome

    def _enter(self, form: pb.FormGroup, generation: int) -> ActionRunner:
        source = self._source(form)
        self._monitor.phases.fire(Trigger.DONE)
        self._pristine = False
        self._entry = Attempt(self._process, source, self._peers.exchange, self._peers.share, self._release)
        actions = ActionRunner(self._action_context, form, generation, self._entry.committer, self._entry.protected)
        self._entry.committer.run_actions = actions.at_top
        self._job = Job(self._entry, generation)
        self._process.setup_replay.enter()
        self._monitor.page.step = self._job.step
        self._monitor.phases.fire(Trigger.DONE)
        self._monitor.check()
        return actions

    def _source(self, form: pb.FormGroup) -> Source | None:
        if form.HasField("saved"):
            return state_transfer.from_saved(
                form, self._monitor, self._action_context.arena, self._local_buffers, self._peers
            )
        if not form.commit_index:
            return None
        own = next((copy for copy in self._kept if copy.commit_index == form.commit_index), None)
        source = state_transfer.from_ranks(form, self._monitor.rank, own, self._local_buffers, self._peers)
        self._kept = [source.copy, *(older for older in self._kept if older.commit_index < form.commit_index)]
        return source

    def _abort(self, first: bool) -> None:
        self._peers.abort()
        self._group.abort(first)

    def _release(self) -> None:
        assert self._entry and self._job
        if self._job.step and self._entry.protected.is_empty:
            self._link.send(stage_done=pb.StageDone(stage=pb.REPAIR, unprotected=True), generation=self._job.generation)
        self._kept = []
        self._handover.clear()
        if not self._monitor.page.generation % _GENERATIONS_A_TRIM:
            native.trim_heap()

    def _copies(self) -> list[StateCopy]:
        is_live = self._entry and not self._entry.repair.pending and self._group.rejoins  # else the device may hang
        return self._entry.committer.copies() if self._entry and is_live else self._kept

    def _clean(self, distrust: bool) -> None:
        monitor = self._monitor
        monitor.await_stop()
        monitor.reached(pb.STOP)
        monitor.phases.fire(Trigger.DONE)
        self._call_back("on_stop")
        if not self._group.rejoins:
            monitor.stand_down()
        self._group.drain()
        self._kept = [] if distrust else self._copies()
        if self._entry:
            self._live_commit = 0 if distrust or self._entry.repair.pending else self._entry.committer.live_commit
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
        monitor.rearm()
        self._peers.close()
        monitor.phases.fire(Trigger.DONE)

    def _call_back(self, name: str) -> None:
        if self._hooks.callbacks:
            self._hooks.incident = _incident(self._monitor.settlement().incident, self._monitor.page.generation)
            try:
                self._hooks.call(name)
            except BaseException as error:
                self._monitor.report(error, always=True)


def _incident(message: pb.Incident, generation: int) -> Incident:
    return Incident(message.kind, message.rank, message.host, message.step, message.message, generation)


def _identity(value: R) -> R:
    return value


def _raise(error: BaseException) -> NoReturn:
    raise error
