"""The script's loops, its steps and its job.every work, as a sequence of commits."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rankguard.errors import UsageError
from rankguard.faults import phrases
from rankguard.proto import control_pb2 as pb
from rankguard.worker.frameworks.interface import Objects
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.local_state.setup_replay import SetupReplay
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.phases import Phase, Trigger
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.repair import Repair
from rankguard.worker.step.commit import Committer
from rankguard.worker.step.loader_resize import LoaderResize
from rankguard.worker.step.skips import Skips
from rankguard.worker.step.spikes import Spikes
from rankguard.worker.step.vote import NO_LENGTH, inspect_values


@dataclass(frozen=True)
class Work:
    run: Callable[[], object]
    after_step: Callable[[int], bool] | None  # by the steps done
    after_epoch: Callable[[int], bool] | None


@dataclass
class _Unit:
    """A step, or a piece of job.every work, while the script's code for it runs."""

    is_step: bool
    began: float
    passed: bool = False
    committed: bool = False
    ran: bool = False  # a step that the script was given, and the job did not skip


class Loops:
    def __init__(
        self,
        monitor: Monitor,
        committer: Committer,
        objects: Objects,
        protected: Protected,
        repair: Repair,
        setup_replay: SetupReplay,
    ) -> None:
        self.works: list[Work] = []
        self.begun = 0
        self.active: int | None = None  # the loop that the script is in
        self.skips = Skips(monitor)
        self.carry_over = LoaderResize(monitor, committer.cursor, repair.saved_ranks, repair.resized)
        self._monitor = monitor
        self._committer = committer
        self._cursor = committer.cursor
        self._objects = objects
        self._protected = protected
        self._repair = repair
        self._setup_replay = setup_replay
        self._unit: _Unit | None = None
        self._steps_done = 0  # in this loop, in this entry
        self._spikes = Spikes(monitor.schedule.spike_factor) if monitor.schedule.spike_factor else None
        if self._spikes:
            committer.parts.append(self._spikes)

    @property
    def step(self) -> int:
        """In a step, its number, also after the commit; elsewhere, the number of steps done."""
        unit = self._unit if self.active is not None else None
        return self._cursor.step - bool(unit and unit.is_step and unit.committed)

    def run(
        self, count: int, open_loader: Callable[[], ResumableLoader] | None, per_step: int = 1
    ) -> Iterator[tuple[int, list[Any]]]:
        """`count` is of epochs if there is a loader, else of steps."""
        if self.active is not None and self._unit and not self._unit.is_step:
            raise UsageError("a loop of the job cannot start inside job.every work")
        cursor, index = self._cursor, self.begun
        resumable = open_loader() if open_loader else None
        self.begun += 1
        self._note_break()
        if index < cursor.loop:
            self._setup_replay.recall_loop_end(index)
            return
        if self._repair.pending:
            self._repair.resume(lambda: self._take_up(count, resumable, per_step))
        self.active, self._monitor.page.warm_steps, self._steps_done = index, 0, 0
        try:
            if index > cursor.loop:
                self._start(index, count, resumable)
            while not cursor.ended:
                if cursor.due:
                    self._do_work()
                elif cursor.finishing or (cursor.epoch if resumable else cursor.step) >= cursor.stop_at:
                    self._end(index)
                else:
                    yield from self._step(resumable, per_step)
                    if self.active != index:
                        raise UsageError("the job's loops cannot be nested; run them one after the other")
        finally:
            if self.active == index:
                self.active, self._monitor.page.warm_steps = None, -1
                if self._monitor.phases.current is Phase.STEP:  # left with `break`; nobody is to wait for this step
                    self._monitor.phases.fire(Trigger.LEAVE_LOOP)

    @contextlib.contextmanager
    def update(self, values: Sequence[object]) -> Iterator[None]:
        unit = self._unit if self.active is not None else None
        if unit is None:
            raise UsageError("job.update() belongs in a loop over job.steps() or job.batches(), or in job.every work")
        if unit.passed:
            raise UsageError("job.update() was called twice in one step; put all changes into one block")
        if self._monitor.drill and unit.is_step and self._monitor.drill.before_update():
            values = (math.nan, *values[1:])
        bad_value, scalars = inspect_values(values, self._objects)
        spike = self._spikes.judge(scalars) if self._spikes and unit.is_step else None
        self._committer.vote(pb.APPLY_STEP if unit.is_step else pb.APPLY_WORK, bad_value=bad_value, spike=spike)
        unit.passed = True
        yield
        if unit.is_step:
            self._objects.note_step(updated=True)
        self._cursor.changed_at = self._committer.commit_index + 1
        self._commit(unit, scalars[0] if scalars else math.nan)

    def finish(self) -> None:
        if not (self._unit and self._unit.passed and not self._unit.committed):
            raise UsageError("job.finish() belongs inside `with job.update():`")
        self._cursor.finishing = True

    def function_returned(self) -> None:
        self._note_break()
        if self._repair.pending:
            if self._cursor.loop >= 0:
                raise UsageError(
                    f"the job resumes in its loop number {self._cursor.loop + 1}, but entered again the "
                    f"function ran only {self.begun}. It must start the same loops each time: those that are "
                    "finished yield nothing."
                )
            self._repair.resume()
        self.skips.note_end(self._cursor.step)
        self._committer.roll_call()

    def close(self) -> None:
        """The script may still hold a loop's iterator, whose end must not touch the next attempt."""
        self.active = None

    def _take_up(self, count: int, resumable: ResumableLoader | None, per_step: int) -> None:
        cursor = self._cursor
        position = cursor.epoch if resumable else cursor.step
        # A script may also count from where it stands, as in job.steps(total - job.step).
        if self._repair.saved_ranks and count not in (cursor.count, cursor.stop_at - position):
            had = phrases.count(cursor.count, "epoch" if resumable else "step")
            self._monitor.advise(f"the loop had {had} when the checkpoint was saved, and now has {count}")
            cursor.count, cursor.stop_at = count, cursor.stop_at - cursor.count + count
            cursor.ended &= cursor.finishing or position >= cursor.stop_at
        if self._repair.saved_ranks:
            self.skips.note_resumption(cursor.step)
            self.carry_over.check_items(self._protected.own_loaders())
            if resumable:
                self.carry_over.move(resumable, per_step)
        if resumable and cursor.length not in (0, resumable.length or cursor.length):
            self._monitor.advise(
                f"an epoch had {cursor.length} batches when the state was saved, and now has {resumable.length}"
            )
            cursor.length = resumable.length or 0
        if resumable and not cursor.ended:
            self._seek(resumable)

    def _seek(self, resumable: ResumableLoader) -> None:
        if resumable.replays and resumable.position:
            self._monitor.advise(
                f"the loader ({type(resumable.loader).__name__}) has no state_dict, so a recovery replays the epoch's "
                "batches to find its place; a map-style dataset, torchdata's StatefulDataLoader or Grain avoids that"
            )
        resumable.seek(self._cursor.epoch)

    def _start(self, index: int, count: int, resumable: ResumableLoader | None) -> None:
        cursor = self._cursor
        length = resumable.length if resumable else count
        self._committer.vote(pb.START_LOOP, NO_LENGTH if length is None else length, len(self.works), count)
        cursor.loop, cursor.finishing, cursor.ended = index, False, False
        cursor.due = [] if index else self._due_after_step()
        cursor.length = (resumable and resumable.length) or 0
        cursor.count, cursor.stop_at = count, (cursor.epoch if resumable else cursor.step) + count
        self._committer.commit()

    def _end(self, index: int) -> None:
        self._committer.top(Trigger.BEGIN_STEP)
        self._setup_replay.note_loop_end(index)
        self._committer.vote(pb.END_LOOP)
        self._cursor.ended = True
        self._committer.commit()
        self._committer.top(Trigger.END_LOOP)

    def _step(self, resumable: ResumableLoader | None, per_step: int) -> Iterator[tuple[int, list[Any]]]:
        self._committer.top(Trigger.BEGIN_STEP)
        cursor, began = self._cursor, time.monotonic()
        batches = resumable.take(cursor.epoch, per_step) if resumable else []
        if resumable and resumable.warning:
            self._monitor.advise(resumable.warning)
        if resumable and not batches:
            is_later_epoch = cursor.epoch > cursor.stop_at - cursor.count
            if is_later_epoch and not resumable.position and isinstance(resumable.loader, Iterator):
                raise UsageError("job.batches() got an iterator, which its first epoch has used up; pass the dataset")
            resumable.end_epoch()
            self._committer.vote(pb.END_EPOCH)
            cursor.epoch += 1
            cursor.due = [i for i, work in enumerate(self.works) if work.after_epoch and work.after_epoch(cursor.epoch)]
            self._committer.commit()
            return
        unit = self._unit = _Unit(is_step=True, began=began)
        self._monitor.page.before_update = 1
        self._monitor.phases.fire(Trigger.DONE)
        if cursor.step not in self._monitor.skipped_steps:
            self._monitor.step_begins(cursor.step)
            unit.ran = not self.skips.passes_over(cursor.step)
        if unit.ran:
            yield cursor.step, batches
        if not unit.passed:
            self._objects.note_step(updated=False)
        self._close(unit, pb.SKIP_STEP)

    def _do_work(self) -> None:
        self._committer.top(Trigger.BEGIN_WORK)
        if self._cursor.due[0] >= len(self.works):
            raise UsageError("the function must make the same job.every() calls each time it is entered")
        unit = self._unit = _Unit(is_step=False, began=time.monotonic())
        self.works[self._cursor.due[0]].run()
        self._close(unit, pb.END_WORK)

    def _close(self, unit: _Unit, vote_kind_without_update: pb.VoteKind) -> None:
        if not unit.passed:
            self._committer.vote(vote_kind_without_update)
            self._commit(unit, math.nan)
        self._require_whole(unit)
        self._unit = None

    def _commit(self, unit: _Unit, value: float) -> None:
        cursor = self._cursor
        if unit.is_step:
            cursor.step += 1
            cursor.due = self._due_after_step()
        else:
            del cursor.due[0]
        self._committer.commit()
        unit.committed = True
        if unit.is_step:
            self._monitor.page.record_step(cursor.step - 1, time.monotonic() - unit.began, value)
            self._steps_done += unit.ran  # the first step that runs is the slow one
            self._monitor.page.warm_steps = max(0, self._steps_done + 1 - self._objects.warmup_steps)
            self._monitor.step_committed()
            for warning in self._objects.warnings():
                self._monitor.advise(warning)

    def _due_after_step(self) -> list[int]:
        return [i for i, work in enumerate(self.works) if work.after_step and work.after_step(self._cursor.step)]

    def _require_whole(self, unit: _Unit) -> None:
        if unit.passed and not unit.committed:
            self._monitor.check()
            raise UsageError(
                "the script caught an exception from the block of job.update(); that state is half-written"
            )

    def _note_break(self) -> None:
        """Called between loops. A step that is still open was left with `break` or `return`."""
        if unit := self._unit:
            self._require_whole(unit)
            self._unit = None
            self._monitor.advise(
                "a loop was left with break or return, which a fault can undo; job.finish() is remembered"
            )
        if self._monitor.phases.current is not Phase.SETUP:
            self._monitor.phases.fire(Trigger.LEAVE_LOOP)
