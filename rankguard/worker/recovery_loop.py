"""A worker's side of a recovery under `rankguard run`.

Each rank either stays in its loop or enters the function. `RecoveryLoop.recover_in_loop` and `RecoveryLoop.run` have
the stages of each in their order.
"""

import contextlib
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NoReturn, TypeVar

from rankguard.errors import CannotStay, UsageError
from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb
from rankguard.proto import standby, worker_context
from rankguard.proto.worker_context import WorkerContext
from rankguard.state.format.device_copies import device_copies
from rankguard.state.memory.copies import StateCopy
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.state.memory.setup_record import SetupRecord
from rankguard.worker.attempt import Attempt, WorkerRuntime
from rankguard.worker.callbacks import Callback
from rankguard.worker.comm.agent_link import AgentLink
from rankguard.worker.frameworks.interface import Framework
from rankguard.worker.function_call import outcome_of, release_groups
from rankguard.worker.generation import Generations
from rankguard.worker.job import Job
from rankguard.worker.loops.runner import LoopRunner
from rankguard.worker.monitor.stop_protocol import Interrupted
from rankguard.worker.monitor.supervised import SupervisedMonitor
from rankguard.worker.phases import Phase, Trigger
from rankguard.worker.recovery.setup_collectives import Mode
from rankguard.worker.standby_run import StandbyRun
from rankguard.worker.step.action_schedule import last_saves
from rankguard.worker.step.between_steps import ActionContext, ActionRunner
from rankguard.worker.step.commit_state import CommitState
from rankguard.worker.system import native

R = TypeVar("R")

_called = threading.Lock()
_GENERATIONS_BETWEEN_TRIMS = 4  # the step after a trim of the heap has to fault its pages in again
# In a row, with no resumption. A set-up may need its peers in a way that no record shows, and then hangs alone.
_MOST_STAYS = 2


def run_supervised(load: Callable[[], Framework], callbacks: Sequence[Callback], call: partial[R]) -> R:
    ahead = standby.current()
    monitor = SupervisedMonitor((ahead or _own_context()).assignment.schedule)
    try:
        with ahead.unguarded() if ahead else contextlib.nullcontext():
            claim_process()
            loop = RecoveryLoop(monitor, load(), callbacks, call)
    except Exception as error:
        monitor.attach(_own_context())
        monitor.fail(error)
    return loop.run()


def claim_process() -> None:
    if not _called.acquire(blocking=False):
        raise UsageError("a script may call one resilient function, once; run several loops inside it")
    if threading.current_thread() is not threading.main_thread():
        raise UsageError("a resilient function must be called from the main thread")


class RecoveryLoop(Generic[R]):
    _loop_runner: type[LoopRunner] = LoopRunner
    _link: AgentLink
    _generations: Generations
    _record: SetupRecord

    def __init__(
        self, monitor: SupervisedMonitor, framework: Framework, callbacks: Sequence[Callback], call: partial[R]
    ) -> None:
        self._monitor = monitor
        self._group = framework.group
        self._call = call
        self._local_buffers = LocalBuffers()
        self._runtime = WorkerRuntime(framework, monitor, callbacks, self._local_buffers, call, self)
        self._callbacks = self._runtime.callbacks
        self._setup_collectives = self._runtime.setup_collectives
        self.has_attempt_blocks = False
        if self._runtime.script.has_text(".attempt()"):
            self._expect_attempt_blocks()
        self._attempt: Attempt | None = None
        self._job: Job | None = None
        self._actions: ActionRunner | None = None
        self._standby_run: StandbyRun | None = None  # until it is known to hold
        self._fault: pb.Fault | None = None  # this rank's own
        self._last_saves: list[list[int]] = []  # by rank
        self._stays = 0  # since the last resumption
        self._some_stay = False  # in this generation
        self._is_leaving = False  # its process, which only a rank under a trainer finds so late
        self._is_attached = False
        self._is_connected = False
        self._has_entered = False
        self._loops_begun = 0
        self._group.prepare()

    def run(self) -> R:
        """A first start is a recovery with nothing to stop or clean."""
        monitor = self._monitor
        may_run_ahead = self._group.outlives_generation
        while True:
            try:
                if not (may_run_ahead and self._run_ahead()):
                    self._join()
                    self._enter_function()
                outcome = self._run_function()
            except BaseException as error:
                if monitor.phases.current is not Phase.LEAVING:
                    self._report(error)
            else:
                monitor.close()
                release_groups(self._group)
                return outcome()
            may_run_ahead = False

    def recover_in_loop(self) -> None:
        attempt = self._attempt
        assert attempt
        while True:
            try:
                self._stays += 1
                self._stop_and_clean(stays=True)
                self._generations.join_next(is_pristine=False, loops_begun=self._loops_begun)
                if not self._restore_in_place(attempt):
                    self._leave_function()
                self._rebuild_group(stays=True)
                self._monitor.phases.fire(Trigger.DONE)
                self._begin_generation()
                attempt.loops.resume_in_place()
                return
            except BaseException as error:
                if not self.note_fault(error):
                    raise

    # The stages

    def _join(self) -> None:
        """All stages up to the new group, for a rank that is to enter the function."""
        if self._monitor.phases.current is Phase.LEAVING:
            self._finish_leaving()
        else:
            self._attach()
            self._stop_and_clean(stays=False)
            self._generations.join_next(not self._has_entered, self._loops_begun)
        if not self._is_connected:
            self._rebuild_group(stays=False)

    def _stop_and_clean(self, stays: bool) -> None:
        monitor = self._monitor
        if monitor.phases.current is not Phase.STOPPING:
            return
        try:
            self._stop(stays)
            self._clean(stays)
        except Exception as error:
            monitor.fail(error)

    def _stop(self, stays: bool) -> None:
        """Waits until the monitor thread has the stop order, and has aborted the collectives."""
        self._monitor.await_stop()
        self._monitor.report_stage(pb.STOP)
        self._monitor.phases.fire(Trigger.DONE)
        self._call_back_after_stop("on_stop")
        if self._needs_new_process(stays):
            self._monitor.ask_for_replacement()

    def _needs_new_process(self, stays: bool) -> bool:
        if not self._group.rejoins:
            return True
        if stays or not self._attempt:
            return False
        if self._attempt.found.needs_new_process():
            self._monitor.inform(
                "healthy ranks get new processes too, since an iterator or a large object from outside the resilient "
                "function cannot be put back as it was; make it inside the function to avoid that"
            )
            return True
        if not self._has_final_fault and self._attempt.loops.block.was_used:
            self._tell_of_leaving("the fault has reached it outside a loop that job.attempt() can keep")
        return False

    def _clean(self, stays: bool) -> None:
        """Keeps the state that is whole, and ends the connections. A rank that does not stay drops all else."""
        with self._monitor.awaiting_device():
            self._group.drain()
        if self._fault and self._fault.kind == FaultKind.MEMORY:
            device_copies.move_to_host(for_good=True)
        self._generations.kept.keep_after_stop(self._live_commits(), self._fault)
        self._fault = None
        if not self._group.outlives_generation:  # nor do the arrays on its devices
            copies = self._generations.kept.copies
            device_copies.detach([packed for copy in copies for packed in copy.items.values()], share=0)
            device_copies.move_to_host(for_good=False)
        if self._attempt:
            self._loops_begun = max(self._loops_begun, self._attempt.loops.begun)
        if not stays and self._live_commits():
            assert self._attempt
            self._attempt.committer.saver.check()
        self._disconnect()
        if not stays:
            self._drop_attempt()
        self._call_back_after_stop("on_clean")
        self._monitor.end_stop()
        self._generations.peers.close()
        self._monitor.phases.fire(Trigger.DONE)

    def _restore_in_place(self, attempt: Attempt) -> bool:
        state = self._generations.state
        try:
            if not state:
                raise CannotStay("the job starts again from its first step")
            if obstacle := self._group.obstacle_to_staying():
                raise CannotStay(obstacle)
            if self._stays > _MOST_STAYS:
                raise CannotStay(f"{_MOST_STAYS} recoveries in a row have failed with it in its loop")
            with self._monitor.phases.running_once():
                attempt.restore_in_place(state)
        except CannotStay as reason:
            self._tell_of_leaving(str(reason))
            return False
        return True

    def _tell_of_leaving(self, reason: str) -> None:
        self._monitor.inform(f"a healthy rank enters the resilient function again, since {reason}")

    def _tell_of_setting_up_together(self, reason: str) -> None:
        self._monitor.inform(f"all ranks enter the resilient function again, since {reason}")

    def _rebuild_group(self, stays: bool) -> None:
        generations = self._generations
        rows = generations.peers.exchange([int(stays), int(self._is_leaving), *last_saves(generations.order.form)])
        self._some_stay = any(row[0] for row in rows)
        self._last_saves = [row[2:] for row in rows]
        if any(row[1] for row in rows):
            self._await_stop_for_leavers()
        self._group.join(generations.rendezvous)
        self._is_connected = True
        self._monitor.report_stage(pb.REBUILD_GROUP)
        self._callbacks.call_for_incident("on_rebuild_group")

    def _await_stop_for_leavers(self) -> NoReturn:
        """A rank hands its state over only after a stop, so there is no use in going on."""
        self.start_over(asks=self._is_leaving)

    def _enter_function(self) -> None:
        """The new attempt loads the state into the script's objects as the loop starts that it resumes."""
        self._has_entered = True
        self._monitor.phases.fire(Trigger.DONE)
        attempt = self._new_attempt()
        attempt.begin(self._generations.state)
        self._runtime.setup_replay.enter()
        self._setup_collectives.set_mode(self._mode)
        self._setup_collectives.start()
        self._begin_generation()

    def _begin_generation(self) -> None:
        monitor = self._monitor
        attempt = self._attempt
        assert attempt
        context = ActionContext(
            monitor,
            self._link,
            self._generations.arena,
            self._group,
            self._callbacks,
            self._runtime.generators,
            self._local_buffers,
        )
        order = self._generations.order
        self._actions = ActionRunner(context, order, self._last_saves, attempt.committer, attempt.protected)
        attempt.committer.run_actions = self._actions.run
        monitor.page.step = attempt.loops.step
        monitor.phases.fire(Trigger.DONE)
        monitor.check()

    def _run_function(self) -> Callable[[], R]:
        """Until it has ended on all ranks. The result returns or exits as the function did."""
        monitor = self._monitor
        attempt = self._attempt
        assert attempt and self._job
        outcome = outcome_of(self._call, self._job, self._group)
        self.await_rank()
        self._setup_collectives.stop()
        attempt.loops.function_returned()
        assert self._actions
        self._actions.save_final_checkpoint()
        monitor.phases.fire(Trigger.FINISH)
        self._link.send(finished=pb.Finished(), generation=monitor.generation)
        monitor.await_order("release")
        monitor.leave_function(Trigger.DONE)
        attempt.committer.commits.drop_copies()
        attempt.unhook()
        self._generations.peers.close()
        return outcome

    # A standby

    def _run_ahead(self) -> bool:
        """Prepares to enter the function with no rank. False if the process has one."""
        with self.without_taking_rank():
            if ahead := standby.current():
                self._standby_run = StandbyRun(self._new_attempt(), may_guess=self.has_attempt_blocks)
                ahead.when_assigned(self._join_inside_function)
        return ahead is not None

    def _join_inside_function(self) -> None:
        """The standby has got its rank. This may be called from any line of the script."""
        run = self._standby_run
        if not (run and self._attempt):
            return
        run.note_rank()
        try:
            self._join()
            self._has_entered = True
            self._monitor.phases.fire(Trigger.DONE)
            self._attempt.begin(self._generations.state)
            run.check_against_rank(self._mode)
            self._begin_generation()
        except BaseException as error:
            self._report(error)
            raise Interrupted from None
        if not run.must_start_again:
            self._standby_run = None

    # What an attempt tells of

    def note_attempt_block(self) -> None:
        if not self.has_attempt_blocks:  # it is in a module that was imported late
            self._record.note_attempt_blocks()

    def note_fault(self, error: BaseException) -> bool:
        if self._monitor.phases.current in (Phase.LEAVING, Phase.CLEANING, Phase.READY) or self._is_terminating:
            return False
        self._report(error)
        assert self._attempt
        # A job that is about to end lets the script's `finally` blocks run.
        return not (self._has_final_fault or self._attempt.found.needs_new_process())

    def before_resuming(self) -> bool:
        if self._some_stay:
            self._setup_collectives.set_mode(self._mode_with_peers)
            self._agree_on_setup(is_done=True)
        return not self._some_stay

    def on_resumed(self) -> None:
        attempt = self._attempt
        assert attempt
        if attempt.loops.step and attempt.protected.is_empty and attempt.found.is_empty:
            done = pb.StageDone(stage=pb.REPAIR, unprotected=True)
            self._link.send(stage_done=done, generation=self._monitor.generation)
        self._stays = 0
        self._generations.note_resumed()
        self._monitor.inexact.agree(self._generations.peers.share)
        if self._monitor.generation % _GENERATIONS_BETWEEN_TRIMS == 0:
            native.trim_heap()

    def start_over(self, asks: bool) -> NoReturn:
        if asks:
            self._link.send(leaving=pb.Leaving(), generation=self._monitor.generation)
        self._monitor.await_stop()
        raise Interrupted

    def set_up_with_peers(self) -> NoReturn:
        self._agree_on_setup(is_done=False)
        raise AssertionError("all ranks have left the function")

    def await_rank(self) -> None:
        if not self._standby_run:
            return
        if ahead := standby.current():
            ahead.await_rank()
        if self._standby_run and threading.current_thread() is threading.main_thread():
            if self._monitor.phases.current is Phase.SETUP:
                self._monitor.phases.fire(Trigger.LEAVE_FUNCTION)
            raise Interrupted

    def without_taking_rank(self) -> contextlib.AbstractContextManager[None]:
        ahead = standby.current()
        return ahead.unguarded() if ahead else contextlib.nullcontext()

    def advise(self, text: str) -> None:
        self._monitor.advise(text)

    # Their parts

    def _attach(self) -> None:
        """A standby waits here for its rank."""
        if self._is_attached:
            return
        context = _own_context()
        self._is_attached = True
        self._link = self._monitor.attach(context)
        self._local_buffers.open(context.local_buffer_fds)
        self._record = SetupRecord(context.setup_record_fd)
        self._setup_collectives.record = self._record
        if self._record.has_attempt_blocks:
            self._expect_attempt_blocks()
        self._generations = Generations(
            context, self._link, self._monitor, self._callbacks, self._local_buffers, self._group.device_link
        )
        self._monitor.start(self._group, self._abort, self._hand_over_all)

    def _new_attempt(self) -> Attempt:
        self._attempt = Attempt(self._runtime, self._exchange, self._share, self._loop_runner)
        self._job = Job(self._attempt)
        self._attempt.found.enter()
        return self._attempt

    def _disconnect(self) -> None:
        self._is_connected = False
        self._group.disconnect()

    @property
    def _mode(self) -> Mode:
        return Mode.REPLAY if self._some_stay else self._mode_with_peers

    @property
    def _mode_with_peers(self) -> Mode:
        return Mode.RECORD if self.has_attempt_blocks else Mode.PASS

    @property
    def _has_final_fault(self) -> bool:
        return self._fault is not None and self._fault.final

    @property
    def _is_terminating(self) -> bool:
        """As by Ctrl-C: no stop order will come."""
        return bool(self._monitor.page.terminating) and not self._monitor.stop.stopping

    def _expect_attempt_blocks(self) -> None:
        self.has_attempt_blocks = self._group.outlives_generation
        self._runtime.search.may_rewind = self.has_attempt_blocks

    def _report(self, error: BaseException) -> None:
        phase = self._monitor.phases.current
        if self._attempt:
            self._attempt.protected.objects.end_reading()  # a stop may have come just as one began or ended
        if not self._is_attached and self._standby_run:  # with a rank, the function may not raise that
            with self.without_taking_rank():
                self._drop_attempt()
            return
        if phase is Phase.SETUP and self._standby_run and self._standby_run.must_start_again:
            self._monitor.phases.fire(Trigger.LEAVE_FUNCTION)
            return
        if self._is_terminating or phase in (Phase.CLEANING, Phase.READY):
            raise error
        if phase is not Phase.STOPPING:  # else a block has reported what came before it
            self._monitor.leave_function(Trigger.FAIL)
            self._fault = self._monitor.report_error(error)

    def _agree_on_setup(self, is_done: bool) -> None:
        """Where some ranks stay, all come here once the others have set up, or have found that they cannot alone."""
        own = array("q", [is_done, *self._group.describe_sub_groups()])
        rows = [array("q", data).tolist() for data in self._generations.peers.share(own.tobytes())]
        if not (all(row[0] for row in rows) and self._group.join_sub_groups([row[1:] for row in rows])):
            self._tell_of_setting_up_together(
                "one could not set up alone: its collectives or its process groups are not those of the first time, "
                "or their results were not kept"
            )
            self._leave_function()

    def _leave_function(self) -> NoReturn:
        """The script's `finally` blocks are about to run. They must reach neither the state nor a peer."""
        self._monitor.phases.fire(Trigger.LEAVE_FUNCTION)
        self._generations.detach_copies()
        self._disconnect()
        raise Interrupted

    def _finish_leaving(self) -> None:
        try:
            self._drop_attempt()
        except Exception as error:
            self._monitor.fail(error)
        self._monitor.phases.fire(Trigger.DONE)
        self._monitor.check()

    def _drop_attempt(self) -> None:
        if self._standby_run:
            self._standby_run.close()
        opaque = self._attempt.found.opaque_values() if self._attempt else []
        if self._attempt:
            self._attempt.close()
        if self._job:
            self._job._invalidate()
        self._standby_run = None
        self._attempt = None
        self._job = None
        self._actions = None
        self._setup_collectives.set_mode(Mode.PASS)
        self._group.leave()
        opaque.clear()
        if self._is_attached:
            if self._record.has_attempt_blocks:
                self._expect_attempt_blocks()
            # Objects built outside the function live on, and wrapping them again overwrites them.
            self._generations.detach_copies()
        self._group.finish_leaving()

    def _exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        return self._generations.peers.exchange(numbers)

    def _share(self, data: bytes) -> list[bytes]:
        if self._monitor.phases.current is Phase.LEAVING:
            raise Interrupted
        return self._generations.peers.share(data)

    def _abort(self, is_first: bool) -> None:
        self._generations.peers.abort()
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

    def _hand_over_all(self, note_progress: Callable[[], None]) -> None:
        with self._group.passing_stuck_work():
            self._generations.hand_over(self._generations.kept.whole_copies(self._live_commits()), note_progress)


def _own_context() -> WorkerContext:
    context = worker_context.claim()
    assert context
    return context
