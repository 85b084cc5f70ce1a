"""Runs the script's loops, their steps and the work of `job.every()` as a sequence of commits."""

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rankguard.errors import UsageError
from rankguard.proto import control_pb2 as pb
from rankguard.state.format.local_state import LocalState
from rankguard.worker.interpreter.consumer import find_consumer
from rankguard.worker.interpreter.script_code import ScriptCode
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.local_state.setup_replay import SetupReplay
from rankguard.worker.loops.attempt_block import AttemptBlock, InLoopRecovery
from rankguard.worker.loops.between_loops import BetweenLoops
from rankguard.worker.loops.breaks import Breaks
from rankguard.worker.loops.counters import EnumerateCounters
from rankguard.worker.loops.last_batches import LastBatches
from rankguard.worker.loops.loader_resize import LoaderResize
from rankguard.worker.loops.loaders import Loaders
from rankguard.worker.loops.resume import adopt_count, seek_loader
from rankguard.worker.loops.rewinding import Rewinder
from rankguard.worker.loops.skips import SkippedSteps
from rankguard.worker.loops.values import SpikeDetector, inspect_values
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.monitor.stop_protocol import Interrupted
from rankguard.worker.phases import Phase, Trigger
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.found_state import FoundState
from rankguard.worker.recovery.repair import Repair
from rankguard.worker.recovery.setup_collectives import SetupCollectives
from rankguard.worker.recovery.state_transfer import ResumeState
from rankguard.worker.step.commit import Committer
from rankguard.worker.step.vote import NO_LENGTH, Vote

Steps = Iterator[tuple[int, list[Any]]]  # each step's number and batches


@dataclass(frozen=True)
class PeriodicWork:
    """One call of `job.every()`. Its conditions are asked with the number of steps or epochs that are done."""

    run: Callable[[], object]
    after_step: Callable[[int], bool] | None
    after_epoch: Callable[[int], bool] | None


@dataclass
class Transaction:
    """A step, or one run of periodic work, while the script's code for it runs."""

    is_step: bool
    began: float
    ran: bool = False  # a step that the script was given, and the job did not skip
    passed: bool = False  # its vote has
    committed: bool = False


class LoopRunner:
    def __init__(
        self,
        monitor: Monitor,
        committer: Committer,
        protected: Protected,
        repair: Repair,
        setup_replay: SetupReplay,
        found: FoundState,
        between: BetweenLoops,
        loaders: Loaders,
        breaks: Breaks | None,
        recovery: InLoopRecovery | None,
        script: ScriptCode,
        setup_collectives: SetupCollectives,
    ) -> None:
        """`breaks` and `recovery` are None without `rankguard run`."""
        self._periodic_work: list[PeriodicWork] = []
        self.loaders = loaders
        self.begun = 0  # how many loops the script has started, with those of iterations that were left out
        self.active: int | None = None  # the loop that it is in
        self.skipped = SkippedSteps(monitor)
        self.loader_resize = LoaderResize(monitor, committer.cursor, repair)
        self.block = AttemptBlock(monitor, recovery, between.script_frames)
        self._monitor = monitor
        self._committer = committer
        self._cursor = committer.cursor
        self._objects = protected.objects
        self._protected = protected
        self._repair = repair
        self._setup_replay = setup_replay
        self._found = found
        self._is_in_found_loop = False
        self._between = between
        self._breaks = breaks
        self._recovery = recovery
        self._script = script
        self._setup_collectives = setup_collectives
        self._resumable: ResumableLoader | None = None  # of the active loop
        self._counters = EnumerateCounters()
        self._last_batches = LastBatches(self._objects)
        self._rewinder = Rewinder(committer, repair, found, self._last_batches)
        committer.saver.owners += [self._counters, self._last_batches]
        self._transaction: Transaction | None = None
        self._steps_run = 0  # in this loop, in this attempt
        self._spikes: SpikeDetector | None = None
        if monitor.schedule.spike_factor:
            self._spikes = SpikeDetector(monitor.schedule.spike_factor)
            committer.saver.owners.append(self._spikes)

    @property
    def step(self) -> int:
        """In a step, its number, also after the commit. Elsewhere, the number of steps done."""
        transaction = self._transaction
        if self.active is not None and transaction and transaction.is_step and transaction.committed:
            return self._cursor.step - 1
        return self._cursor.step

    def run(self, count: int, open_loader: Callable[[], ResumableLoader] | None, per_step: int = 1) -> Steps:
        """One loop. `count` is of epochs if there is a loader, else of steps."""
        if self.active is not None and self._transaction and not self._transaction.is_step:
            raise UsageError("a loop of the job cannot start inside job.every work")
        cursor = self._cursor
        self._leave_last_loop()
        index = self._between.find_loop(self.begun)
        self.begun = index + 1
        self._objects.note_loop_start(index)
        self._setup_replay.next_loop = index + 1
        resumable = open_loader() if open_loader else None
        if index < cursor.loop:  # it was finished before the fault
            self._between.pass_finished_loop(index)
            return
        self._setup_collectives.stop()
        self._found.enter_loop(index, resumable, self._between.is_replayed)
        self._is_in_found_loop = True
        self._follow_consumer()
        if index > cursor.loop:
            self._between.note_first_iterations()
        if self._repair.pending:
            self._repair.resume(lambda: self._fit_position(count, resumable, per_step))
        self.active = index
        self._resumable = resumable
        self._note_first_step_is_next()
        if self._breaks:
            self._breaks.enter_loop(partial(_call_if_alive, weakref.WeakMethod(self._note_closed), index))
        try:
            while index > cursor.loop or not cursor.ended:
                try:
                    if index > cursor.loop:
                        self._start_loop(index, count, resumable)
                    elif cursor.due:
                        self._run_periodic_work()
                    elif cursor.finishing or self._position(resumable) >= cursor.stop_at:
                        self._end_loop(index)
                    else:
                        yield from self._run_step(resumable, per_step)
                except BaseException as error:
                    if self.active != index or isinstance(error, GeneratorExit) or not self.block.catch(error):
                        raise
                # This comes after the `except` block, whose exception would keep the failed step's tensors alive.
                if self.block.is_broken:
                    self._recover_in_place()
        except GeneratorExit:
            self._note_closed(index)
            raise
        except BaseException:
            if self.active == index:
                self._deactivate()
                self._leave_found_loop()
            raise
        self._deactivate()
        self._note_loop_end()

    @contextlib.contextmanager
    def update(self, values: Sequence[object]) -> Iterator[None]:
        self._found.note_update(entering=True)
        transaction = self._transaction
        if self.active is None or transaction is None:
            raise UsageError("job.update() belongs in a loop over job.steps() or job.batches(), or in job.every work")
        if transaction.passed:
            raise UsageError("job.update() was called twice in one step; put all changes into one block")
        is_step = transaction.is_step
        if is_step and self._monitor.injector.before_update():
            values = (math.nan, *values[1:])
        scalars: list[float] = []

        def judge(vote: Vote) -> tuple[Vote, str]:
            bad_value, scalars[:] = inspect_values(values, self._objects)
            spike, spike_message = self._spikes.check(scalars) if self._spikes and is_step else (0, "")
            return vote._replace(bad_value=bad_value, spike=spike) if bad_value or spike else vote, spike_message

        if is_step and self._breaks and self._breaks.may_follow:
            self._committer.tail_may_write = True  # a rank that is stopped in the tail may not have come to its break
        self._committer.vote(Vote(pb.APPLY_STEP if is_step else pb.APPLY_WORK), values, judge)
        transaction.passed = True
        yield
        self._found.note_update(entering=False)
        if is_step:
            self._objects.note_step(updated=True)
        self._cursor.changed_at = self._committer.commits.index + 1
        self._commit(transaction, scalars[0] if scalars else math.nan)

    def attempt(self) -> AttemptBlock:
        if self.active is None:
            raise UsageError("job.attempt() belongs in a loop over job.steps() or job.batches(), around a step")
        return self.block

    def add_periodic_work(self, work: PeriodicWork) -> None:
        self._between.note_setup_call()
        self._periodic_work.append(work)

    def finish(self) -> None:
        transaction = self._transaction
        if not (transaction and transaction.passed and not transaction.committed):
            raise UsageError("job.finish() belongs inside `with job.update():`")
        self._cursor.finishing = True

    def function_returned(self) -> None:
        self._leave_last_loop()
        self._between.close()
        if self._repair.pending:
            if self._cursor.loop >= 0:
                raise UsageError(
                    f"the job resumes in its loop number {self._cursor.loop + 1}, but entered again the "
                    f"function ran only {self.begun}. It must take the same path to that loop each time."
                )
            self._repair.resume()
        if self._breaks and self._between.record and not self._between.record.place:  # in no outer loop
            self._breaks.note_return()
        self.skipped.note_end(self._cursor.step)
        self._committer.final_vote()

    def close(self) -> None:
        """The script may still hold a loop's iterator, whose end must not touch the next attempt."""
        self.active = None
        self.block.leave_loop()
        if self._breaks:
            self._breaks.stop()
        self._between.close()
        self.loaders.close()

    # A recovery in place

    def restore_in_place(self, state: ResumeState) -> None:
        assert self.active is not None
        self._rewinder.restore(state, self.active, self._resumable)

    def resume_in_place(self) -> None:
        self._repair.resume(self._fit_position_in_place)
        self._rewinder.must_seek = False

    def _recover_in_place(self) -> None:
        assert self._recovery
        self._transaction = None
        self.block.drop_temporaries()
        self._rewinder.note_stop()
        self._monitor.stop.awaits_block = False
        self._recovery.recover_in_loop()
        self.block.is_broken = False
        self._note_first_step_is_next()

    def _fit_position_in_place(self) -> None:
        assert self._breaks
        self._breaks.agree()
        self._breaks.forget_if_open()
        if self._resumable and self._rewinder.must_seek:
            with self._found.keeping_values():
                seek_loader(self._monitor, self._cursor, self._resumable)

    # Loops and epochs

    def _follow_consumer(self) -> None:
        if not self._breaks:
            return
        consumer = find_consumer(self._script)
        self._counters.follow(consumer.counters)
        self.block.enter_loop(consumer)
        for name in consumer.wrappers_with_position:
            why = "it wraps a loop of the job, and starts again from its first item; use the step's number instead"
            self._monitor.note_inexact(f"{name}()", why)

    def _note_first_step_is_next(self) -> None:
        self._steps_run = 0
        self._monitor.page.warm_steps = 0

    def _position(self, resumable: ResumableLoader | None) -> int:
        return self._cursor.epoch if resumable else self._cursor.step

    def _fit_position(self, count: int, resumable: ResumableLoader | None, per_step: int) -> None:
        assert self._breaks
        self._breaks.agree()
        if self._repair.saved_ranks:  # the state is from a checkpoint
            adopt_count(self._monitor, self._cursor, count, counts_epochs=resumable is not None)
            self.skipped.note_resumption(self._cursor.step)
            self.loader_resize.check_items(self._protected.own_loaders())
            if resumable:
                self.loader_resize.move(resumable, per_step)
        self._breaks.forget_if_open()
        if resumable:
            with self._found.keeping_values():
                seek_loader(self._monitor, self._cursor, resumable)
                self._found.note_loading(resumable)

    def _start_loop(self, index: int, count: int, resumable: ResumableLoader | None) -> None:
        self.loaders.note_names(resumable)
        length = resumable.length if resumable else count
        self._committer.vote(
            Vote(pb.START_LOOP, NO_LENGTH if length is None else length, len(self._periodic_work), rounds=count)
        )
        cursor = self._cursor
        cursor.loop = index
        cursor.finishing = False
        cursor.ended = False
        cursor.due = self._due_at_start(index)
        cursor.length = length if resumable and length else 0
        cursor.count = count
        cursor.stop_at = self._position(resumable) + count
        self._committer.commit()

    def _end_epoch(self, resumable: ResumableLoader) -> None:
        cursor = self._cursor
        is_later_epoch = cursor.epoch > cursor.stop_at - cursor.count
        if is_later_epoch and not resumable.position and isinstance(resumable.loader, Iterator):
            raise UsageError("job.batches() got an iterator, which its first epoch has used up; pass the dataset")
        resumable.end_epoch()
        self._committer.vote(Vote(pb.END_EPOCH))
        cursor.epoch += 1
        cursor.due = self._due_after_epoch()
        self._committer.commit()

    def _end_loop(self, index: int) -> None:
        self._committer.prepare(Trigger.BEGIN_STEP)
        if not self._between.is_on:
            self._setup_replay.note_loop_end(index)
        self._committer.vote(Vote(pb.END_LOOP))
        self._cursor.ended = True
        self._committer.commit()
        self._committer.prepare(Trigger.END_LOOP)

    def _note_loop_end(self) -> None:
        if self._breaks:
            self._breaks.stop()
        self._between.note_loop_end()
        self._leave_found_loop()
        self._setup_collectives.start()
        self._between.follow_script()

    def _note_closed(self, index: int) -> None:
        """The script has let go of the loop's iterator in a step."""
        if self.active == index:
            self._deactivate()
            if self._breaks:
                self._breaks.await_script(self._note_left)
            else:
                self._leave_found_loop()

    def _note_left(self, with_break: bool) -> None:
        transaction = self._transaction
        if self.block.is_broken:  # a wrapper has ended the loop, and the code after it must not see the broken step
            raise Interrupted
        if with_break and self._breaks and transaction and transaction.passed == transaction.committed:
            self._transaction = None
            self._breaks.end_loop(after_commit=transaction.committed)
            self._note_loop_end()
        else:
            self._leave_found_loop()

    def _deactivate(self) -> None:
        self.active = None
        self._resumable = None
        self._last_batches.drop()
        self.block.leave_loop()
        self._monitor.page.warm_steps = -1
        if self._monitor.phases.current is Phase.STEP:  # left with `break`; nobody is to wait for this step
            self._monitor.phases.fire(Trigger.LEAVE_LOOP)

    def _leave_found_loop(self) -> None:
        if self._is_in_found_loop:
            self._is_in_found_loop = False
            self._found.leave_loop()

    def _leave_last_loop(self) -> None:
        """Called between loops. A step that is still open was left in a way that could not be seen."""
        self._leave_found_loop()
        if self._transaction:
            self._require_whole(self._transaction)
            self._transaction = None
            if self._breaks:
                self._breaks.stop()
                self._monitor.advise(
                    "a loop was left by an exception, or with break while a variable held its iterator. A fault can "
                    "undo that; write job.steps() or job.batches() in the `for` line, or use job.finish()"
                )
        if self._monitor.phases.current is not Phase.SETUP:
            self._monitor.phases.fire(Trigger.LEAVE_LOOP)

    # Steps and periodic work

    def _run_step(self, resumable: ResumableLoader | None, per_step: int) -> Steps:
        monitor = self._monitor
        self._committer.prepare(Trigger.BEGIN_STEP)
        began = time.monotonic()
        batches = self._load(resumable, per_step) if resumable else []
        if resumable and not batches:
            self._end_epoch(resumable)
            return
        step = self._cursor.step
        transaction = Transaction(is_step=True, began=began)
        self._transaction = transaction
        monitor.page.before_update = True
        monitor.phases.fire(Trigger.DONE)
        if step not in monitor.skipped_steps:
            monitor.injector.step_begins(step)
            transaction.ran = not self.skipped.skips(step)
        if transaction.ran:
            index = self.active
            yield step, batches
            if self.block.is_broken:
                return
            if self.active != index:
                raise UsageError(
                    "the job's loops cannot be nested, and one that was left cannot go on; run them one after the other"
                )
        if not transaction.passed:
            self._objects.note_step(updated=False)
        self._close(transaction, pb.SKIP_STEP)

    def _load(self, resumable: ResumableLoader, per_step: int) -> list[Any]:
        monitor = self._monitor
        if self._last_batches.is_waiting:
            return self._last_batches.take_again()
        self._last_batches.drop()
        self._rewinder.is_loading = True
        collectives = self._committer.collectives_begun()
        batches = resumable.take(self._cursor.epoch, per_step)
        has_communicated = self._committer.collectives_begun() != collectives
        resumable.communicates |= has_communicated
        self._rewinder.is_loading = False
        self._found.note_loading(resumable)
        if resumable.warning:
            monitor.advise(resumable.warning)
        if resumable.problem and not resumable.is_ignored:
            monitor.note_inexact("loader", resumable.problem)
        # A replacement loads these batches again, and must then find the others in the loader's collectives.
        if batches and self.block.is_on and not (has_communicated or resumable.seeks_with_peers):
            keep = partial(self._last_batches.keep, self._committer.commits.index, batches, self._read_after_loading)
            self._committer.read_after_loading(keep)
            monitor.check()
        return batches

    def _read_after_loading(self) -> LocalState:
        self._found.capture_after_loading()
        return self._committer.saver.read()

    def _run_periodic_work(self) -> None:
        self._committer.prepare(Trigger.BEGIN_WORK)
        self._monitor.stop.awaits_block = False
        index = self._cursor.due[0]
        if index >= len(self._periodic_work):
            raise UsageError("the function must make the same job.every() calls each time it is entered")
        transaction = Transaction(is_step=False, began=time.monotonic())
        self._transaction = transaction
        self._periodic_work[index].run()
        self._close(transaction, pb.END_WORK)

    def _close(self, transaction: Transaction, vote_kind_without_update: pb.VoteKind) -> None:
        if not transaction.passed:
            self._committer.vote(Vote(vote_kind_without_update))
            self._commit(transaction, math.nan)
        self._require_whole(transaction)
        self._transaction = None

    def _commit(self, transaction: Transaction, value: float) -> None:
        self._advance(transaction.is_step)
        self._committer.commit()
        transaction.committed = True
        if transaction.is_step:
            self._report_step(transaction, value)

    def _advance(self, is_step: bool) -> None:
        cursor = self._cursor
        if is_step:
            cursor.step += 1
            cursor.due = self._due_after_step()
        else:
            del cursor.due[0]

    def _report_step(self, transaction: Transaction, value: float) -> None:
        monitor = self._monitor
        monitor.page.record_step(self._cursor.step - 1, time.monotonic() - transaction.began, value)
        if transaction.ran:  # the first step that runs is the slow one
            self._steps_run += 1
        monitor.page.warm_steps = max(0, self._steps_run + 1 - self._objects.warmup_steps)
        monitor.step_committed()
        for warning in self._objects.warnings():
            monitor.advise(warning)

    def _due_at_start(self, index: int) -> list[int]:
        return self._due_after_step() if index == 0 else []

    def _due_after_step(self) -> list[int]:
        step = self._cursor.step
        return [i for i, work in enumerate(self._periodic_work) if work.after_step and work.after_step(step)]

    def _due_after_epoch(self) -> list[int]:
        epoch = self._cursor.epoch
        return [i for i, work in enumerate(self._periodic_work) if work.after_epoch and work.after_epoch(epoch)]

    def _require_whole(self, transaction: Transaction) -> None:
        if transaction.passed and not transaction.committed:
            self._monitor.check()
            raise UsageError(
                "the script caught an exception from the block of job.update(); that state is half-written"
            )


def _call_if_alive(method: "weakref.WeakMethod[Callable[[int], None]]", index: int) -> None:
    if call := method():
        call(index)
