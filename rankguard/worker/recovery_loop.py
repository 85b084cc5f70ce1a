"""A worker's side of a recovery under `rankguard run`. `RecoveryLoop.run` has the stages in their order."""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from rankguard.errors import UsageError
from rankguard.proto import control_pb2 as pb
from rankguard.proto.status_page import StatusPage
from rankguard.proto.worker_context import WorkerContext
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.copies import StateCopy, ready_report
from rankguard.state.memory.files import ArenaLink
from rankguard.state.memory.handover import Handover
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.worker.attempt import Attempt, WorkerRuntime
from rankguard.worker.callbacks import Callback
from rankguard.worker.comm.agent_link import AgentLink
from rankguard.worker.comm.peers import Peers, listen_on
from rankguard.worker.frameworks.interface import Framework, GroupRendezvous, ProcessGroups
from rankguard.worker.frameworks.own_calls import AcceptsOwnCalls
from rankguard.worker.job import Job
from rankguard.worker.monitor.supervised import SupervisedMonitor
from rankguard.worker.phases import Phase, Trigger
from rankguard.worker.recovery import state_transfer
from rankguard.worker.recovery.kept_copies import KeptCopies
from rankguard.worker.recovery.state_transfer import ResumeState
from rankguard.worker.step.between_steps import ActionContext, ActionRunner
from rankguard.worker.step.commit_state import CommitState
from rankguard.worker.system import native

R = TypeVar("R")

_called = threading.Lock()
_GENERATIONS_BETWEEN_TRIMS = 4  # the step after a trim of the heap has to fault its pages in again


def run_supervised(
    context: WorkerContext, load: Callable[[], Framework], callbacks: Sequence[Callback], call: partial[R]
) -> R:
    page = StatusPage.mapped(context.page_fd)
    link = AgentLink(context.socket_fd, page)
    monitor = SupervisedMonitor(int(os.environ["RANK"]), page, link, context.assignment)
    try:
        if not _called.acquire(blocking=False):
            raise UsageError("a script may call one resilient function, once; run several loops inside it")
        page.generation = context.assignment.generation
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("a resilient function must be called from the main thread")
        loop = RecoveryLoop(context, link, monitor, load(), callbacks, call)
    except Exception as error:
        monitor.fail(error)
    return loop.run()


class RecoveryLoop(Generic[R]):
    def __init__(
        self,
        context: WorkerContext,
        link: AgentLink,
        monitor: SupervisedMonitor,
        framework: Framework,
        callbacks: Sequence[Callback],
        call: partial[R],
    ) -> None:
        self._assignment = context.assignment
        self._link = link
        self._monitor = monitor
        self._group = framework.group
        self._call = call
        self._local_buffers = LocalBuffers(context.local_buffer_fds)
        self._runtime = WorkerRuntime(framework, monitor, callbacks, self._local_buffers, call)
        self._callbacks = self._runtime.callbacks
        self._arena = Arena(ArenaLink(context.arena_fd).locate)
        self._action_context = ActionContext(
            monitor, link, self._arena, self._group, self._callbacks, self._runtime.generators, self._local_buffers
        )
        self._handover = Handover(context.handover_fd)
        self._kept = KeptCopies(self._handover.get())
        self._attempt: Attempt | None = None
        self._job: Job | None = None
        self._has_entered = False
        self._loops_begun = 0

    def run(self) -> R:
        """A first start is a recovery with nothing to stop or clean."""
        monitor = self._monitor
        monitor.start(self._group, self._abort, self._hand_over_all)
        fault = None
        while True:
            # This comes after the `except` block, whose exception would keep the failed step's tensors alive.
            if monitor.phases.current is Phase.STOPPING:
                try:
                    self._stop()
                    self._clean(fault)
                except Exception as error:
                    monitor.fail(error)
            store_listener = self._report_ready()
            order = self._await_form()
            try:
                self._rebuild_group(order, store_listener)
                self._repair(order)
                outcome = self._resume(order)
            except BaseException as error:
                if monitor.page.terminating and not monitor.stop.stopping:  # as by Ctrl-C: no stop order will come
                    raise
                monitor.leave_function(Trigger.FAIL)
                fault = monitor.report_error(error)
            else:
                monitor.close()
                release_groups(self._group)
                return outcome()

    # The stages

    def _stop(self) -> None:
        """Waits until the monitor thread has the stop order, and has aborted the collectives."""
        self._monitor.await_stop()
        self._monitor.report_stage(pb.STOP)
        self._monitor.phases.fire(Trigger.DONE)
        self._call_back_after_stop("on_stop")
        if not self._group.rejoins:
            self._monitor.ask_for_replacement()
        elif self._attempt and self._attempt.found.needs_new_process():
            self._monitor.inform(
                "healthy ranks get new processes too, since an iterator or a large object from outside the resilient "
                "function cannot be put back as it was; make it inside the function to avoid that"
            )
            self._monitor.ask_for_replacement()

    def _clean(self, fault: pb.Fault | None) -> None:
        """Keeps the state that is whole, and drops everything else of the failed attempt."""
        self._group.drain()
        self._kept.keep_after_stop(self._live_commits(), fault)
        self._drop_attempt()
        self._group.leave()
        for copy in self._kept.copies:
            copy.detach()  # objects built outside the function live on, and wrapping them again overwrites them
        self._group.finish_leaving()
        self._call_back_after_stop("on_clean")
        self._monitor.end_stop()
        self._peers.close()
        self._monitor.phases.fire(Trigger.DONE)

    def _report_ready(self) -> socket.socket:
        """Tells the controller what state this rank holds. Returns a listener for the new group's store."""
        store_listener = listen_on(self._assignment.address)
        self._peers = Peers(self._monitor.rank, self._assignment.address, self._assignment.peer_secret)
        ready = ready_report(self._kept.copies, self._local_buffers)
        ready.store_port = store_listener.getsockname()[1]
        ready.peer_port = self._peers.port
        ready.pristine = not self._has_entered
        ready.loops_begun = self._loops_begun
        self._link.send(ready=ready)
        return store_listener

    def _await_form(self) -> pb.Order:
        while True:
            order = self._monitor.next_order()
            if order.HasField("form"):
                return order
            if order.HasField("hand_over"):
                self._hand_over_for_final_save(order.hand_over)

    def _rebuild_group(self, order: pb.Order, store_listener: socket.socket) -> None:
        monitor = self._monitor
        form = order.form
        rendezvous = self._rendezvous(form, store_listener)
        self._kept.note_form(form)
        if form.commit_index == 0:
            self._local_buffers.forget_commits()
        monitor.skipped_steps = set(form.skipped_steps)
        monitor.page.commit_index = form.commit_index
        monitor.page.before_update = False
        monitor.page.warm_steps = -1
        self._callbacks.set_incident(form.incident if form.HasField("incident") else None, order.generation)
        monitor.phases.fire(Trigger.FORM_GROUP)
        self._peers.connect(order.generation, form.peers)
        self._group.join(rendezvous)
        monitor.report_stage(pb.REBUILD_GROUP)
        self._callbacks.call_for_incident("on_rebuild_group")

    def _repair(self, order: pb.Order) -> None:
        """Gets this rank's state. The new attempt loads it into the script's objects as protect() names them."""
        state = self._fetch_state(order.form)
        self._monitor.phases.fire(Trigger.DONE)
        self._has_entered = True
        self._attempt = Attempt(self._runtime, self._peers.exchange, self._peers.share, state, self._on_resumed)

    def _resume(self, order: pb.Order) -> Callable[[], R]:
        """Runs the function until it has ended on all ranks. The result returns or exits as the function did."""
        monitor = self._monitor
        attempt = self._attempt
        assert attempt
        actions = ActionRunner(self._action_context, order, attempt.committer, attempt.protected)
        attempt.committer.run_actions = actions.run
        self._job = Job(attempt, order.generation)
        attempt.found.enter()
        self._runtime.setup_replay.enter()
        monitor.page.step = attempt.loops.step
        monitor.phases.fire(Trigger.DONE)
        monitor.check()
        outcome = _outcome_of(self._call, self._job, self._group)
        attempt.loops.function_returned()
        actions.save_final_checkpoint()
        monitor.phases.fire(Trigger.FINISH)
        self._link.send(finished=pb.Finished(), generation=order.generation)
        monitor.await_order("release")
        monitor.leave_function(Trigger.DONE)
        attempt.unhook()
        self._peers.close()
        return outcome

    # Their parts

    def _abort(self, is_first: bool) -> None:
        self._peers.abort()
        self._group.abort(is_first)

    def _call_back_after_stop(self, name: str) -> None:
        if not self._callbacks.has_any:
            return
        self._callbacks.set_incident(self._monitor.await_resolution().incident, self._monitor.page.generation)
        try:
            self._callbacks.call_for_incident(name)
        except BaseException as error:
            self._monitor.report_error(error, always=True)

    def _live_commits(self) -> CommitState[StateCopy] | None:
        """None unless the script's objects hold the state. Where a group cannot rejoin, reading them may hang."""
        attempt = self._attempt
        if attempt and not attempt.repair.pending and self._group.rejoins:
            return attempt.committer.commits
        return None

    def _drop_attempt(self) -> None:
        if self._attempt:
            self._loops_begun = max(self._loops_begun, self._attempt.loops.begun)
            self._attempt.close()
        if self._job:
            self._job._invalidate()
        self._attempt = None
        self._job = None

    def _hand_over_all(self) -> None:
        """This process is to be replaced, and its successor gets these copies."""
        self._handover.put(self._kept.whole_copies(self._live_commits()))

    def _hand_over_for_final_save(self, request: pb.HandOver) -> None:
        """The job is ending, and the agent saves this copy."""
        copy = self._kept.at(request.commit_index)
        self._handover.put([copy.only(request.parts)] if copy else [])
        if copy and request.user_folder and request.commit_index == self._kept.live_index:
            try:
                self._callbacks.call_for_action("on_save", "save", copy.step, Path(os.fsdecode(request.user_folder)))
            except Exception as error:
                self._monitor.advise(f"on_save failed, so the last checkpoint may lack its files: {error!r}")
        self._link.send(handed_over=pb.HandedOver())

    def _rendezvous(self, form: pb.FormGroup, store_listener: socket.socket) -> GroupRendezvous:
        hosts_store = form.store_rank == self._monitor.rank
        if not hosts_store:
            store_listener.close()
        return GroupRendezvous(
            address=form.peers[form.store_rank].address,
            port=form.store_port,
            listener=store_listener if hosts_store else None,
            own_address=self._assignment.address,
            log_folder=os.fsdecode(self._assignment.log_folder),
            exchange=self._peers.exchange,
            ask_agent=self._monitor.ask_agent,
            advise=self._monitor.advise,
        )

    def _fetch_state(self, form: pb.FormGroup) -> ResumeState | None:
        if form.HasField("saved"):
            has_on_load = self._callbacks.is_overridden("on_load")
            return state_transfer.from_saved(
                form, self._monitor, self._arena, self._local_buffers, self._peers, has_on_load
            )
        if form.commit_index == 0:
            return None
        own = self._kept.at(form.commit_index)
        state = state_transfer.from_ranks(form, self._monitor.rank, own, self._local_buffers, self._peers)
        self._kept.note_received(state.copy)
        return state

    def _on_resumed(self) -> None:
        assert self._attempt and self._job
        if self._job.step and self._attempt.protected.is_empty and self._attempt.found.is_empty:
            self._link.send(stage_done=pb.StageDone(stage=pb.REPAIR, unprotected=True), generation=self._job.generation)
        self._kept.clear()
        self._handover.clear()
        self._monitor.inexact.agree(self._peers.share)
        if self._monitor.page.generation % _GENERATIONS_BETWEEN_TRIMS == 0:
            native.trim_heap()


def call_function(call: partial[R], job: Job, group: ProcessGroups) -> R:
    """`call` holds the resilient function, and the arguments that follow the job."""
    function = partial(call.func, job, *call.args, **call.keywords)
    return group.run_function(function) if isinstance(group, AcceptsOwnCalls) else function()


def release_groups(group: ProcessGroups) -> None:
    if isinstance(group, AcceptsOwnCalls):
        group.release()


def _outcome_of(call: partial[R], job: Job, group: ProcessGroups) -> Callable[[], R]:
    """`sys.exit(0)` counts as a return, and is put off until the other ranks have finished too."""
    try:
        result = call_function(call, job, group)
    except SystemExit as exit_:
        if exit_.code:
            raise
        return partial(_raise, exit_)
    return lambda: result


def _raise(error: BaseException) -> NoReturn:
    raise error
