"""Runs a trainer's loop as stages, each of which is a commit and names the next. The step is one of them.

The trainer's code for a stage is called from here, so a rank stays in this loop through a fault, as with job.attempt().
"""

import contextlib
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rankguard.errors import CannotStay, UsageError
from rankguard.proto import control_pb2 as pb
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.loops.resume import seek_loader
from rankguard.worker.loops.runner import LoopRunner, Steps, Transaction
from rankguard.worker.phases import Trigger
from rankguard.worker.recovery.state_transfer import ResumeState
from rankguard.worker.step.cursor import Cursor

STEP = "step"
_ENDLESS = sys.maxsize // 2  # sums of counts are kept in 64 bits

Stage = Callable[[], str | None]


@dataclass
class StagePlan:
    stages: Mapping[str, Stage]  # a checkpoint knows a stage by its place here
    first: str
    after_end: str | None  # where a job goes on whose checkpoint is of a loop that had ended
    loaders: Sequence[ResumableLoader]  # for the first epochs; the last serves all later ones
    before_save: Callable[[], None]  # the trainer's code has run, and its state is about to be read
    on_restored: Callable[[], None]
    changes: Mapping[str, Sequence[str]]  # the items that a stage other than the step is known to change


class StageRunner(LoopRunner):
    skips_step = False
    _plan: StagePlan
    _next: str | None
    _block: contextlib.ExitStack
    _ends_epoch = False

    def run_stages(self, plan: StagePlan) -> None:
        self._plan = plan
        self._next = plan.first
        self._committer.saver.owners.extend(plan.loaders)
        plan.before_save()
        for _ in self.run(_ENDLESS, (lambda: plan.loaders[-1]) if plan.loaders else None):
            raise AssertionError("the stages are called, and no step is yielded")

    # For the stages

    def begin_update(self, values: Sequence[object]) -> None:
        transaction = self._transaction
        if not (transaction and transaction.is_step):
            raise UsageError(f"loop.begin_update() belongs in the stage {STEP!r}")
        if not transaction.passed:
            self._plan.before_save()
            self._block.enter_context(self.update(values))

    def take(self, count: int) -> list[Any]:
        if not (loader := self._loader_of(self._cursor.epoch)):
            raise UsageError("loop.take() needs a loader, which loop.run() takes")
        return self._load(loader, count)

    def end_epoch(self) -> None:
        if loader := self._loader_of(self._cursor.epoch):
            loader.end_epoch()
        self._ends_epoch = True

    def allow_long_stage(self) -> None:
        """A learnt limit cannot foresee an evaluation or a save, so they get that of a loop's early steps."""
        page = self._monitor.page
        page.warm_steps = min(page.warm_steps, 1)
        page.progressed_at = time.monotonic()
        page.phase_changes += 1

    # In place of the script's for loop

    def _follow_consumer(self) -> None:
        self.block.enter_own_loop()

    def _run_step(self, resumable: ResumableLoader | None, per_step: int) -> Steps:
        monitor = self._monitor
        self._committer.prepare(Trigger.BEGIN_STEP)
        step = self._cursor.step
        transaction = self._begin(is_step=True)
        monitor.page.before_update = True
        monitor.phases.fire(Trigger.DONE)
        if step not in monitor.skipped_steps:
            monitor.injector.step_begins(step)
            transaction.ran = not self.skipped.skips(step)
        self.skips_step = not transaction.ran
        self._call(STEP)
        if not transaction.passed:
            self._objects.note_step(updated=False)
            transaction.is_step = self.skips_step  # else it has found the end of the data
        self._close(transaction, pb.SKIP_STEP)
        return iter(())

    def _run_periodic_work(self) -> None:
        committer = self._committer
        name = list(self._plan.stages)[self._cursor.due[0]]
        always_copied = committer.copied_before_work
        committer.copied_before_work = always_copied.union(self._plan.changes.get(name, ()))
        try:
            committer.prepare(Trigger.BEGIN_WORK)
        finally:
            committer.copied_before_work = always_copied
        transaction = self._begin(is_step=False)
        self._call(name)
        self._close(transaction, pb.END_WORK)

    def _begin(self, is_step: bool) -> Transaction:
        self._ends_epoch = False
        self._transaction = Transaction(is_step, began=time.monotonic())
        return self._transaction

    def _call(self, name: str) -> None:
        with contextlib.ExitStack() as self._block:
            self._next = self._plan.stages[name]()
            if self._next is not None and self._next not in self._plan.stages:
                raise UsageError(f"the stage {name!r} has returned {self._next!r}, which is no stage")
            self._plan.before_save()

    def _advance(self, is_step: bool) -> None:
        self._cursor.step += is_step
        self._cursor.epoch += self._ends_epoch
        self._go_to(self._next)

    def _due_at_start(self, index: int) -> list[int]:
        return self._due_for(self._plan.first)

    def _go_to(self, stage: str | None) -> None:
        self._cursor.due = self._due_for(stage)
        self._cursor.finishing = stage is None

    def _due_for(self, stage: str | None) -> list[int]:
        return [] if stage is None or stage == STEP else [list(self._plan.stages).index(stage)]

    def _loader_of(self, epoch: int) -> ResumableLoader | None:
        loaders = self._plan.loaders
        return loaders[min(epoch, len(loaders) - 1)] if loaders else None

    # A recovery

    def restore_in_place(self, state: ResumeState) -> None:
        cursor = Cursor()
        cursor.load(state.local_state)
        self._resumable = self._loader_of(self._cursor.epoch)
        if self._loader_of(cursor.epoch) is not self._resumable:
            raise CannotStay("the job goes back to the epoch in which the trainer resumed")
        super().restore_in_place(state)

    def _fit_position(self, count: int, resumable: ResumableLoader | None, per_step: int) -> None:
        cursor = self._cursor
        if self._repair.resized:
            raise UsageError(
                f"a trainer cannot resume on another number of ranks than the checkpoint's {self._repair.saved_ranks}. "
                "Resume from one of the trainer's own checkpoints, with a new --checkpoint_dir"
            )
        if self._repair.saved_ranks:
            self.skipped.note_resumption(cursor.step)
            if cursor.finishing and self._plan.after_end:
                cursor.ended = False
                self._go_to(self._plan.after_end)
        self._go_on(must_seek=True)

    def _fit_position_in_place(self) -> None:
        self._go_on(self._rewinder.must_seek)

    def _go_on(self, must_seek: bool) -> None:
        self._plan.on_restored()
        loader = self._loader_of(self._cursor.epoch)
        if not (loader and must_seek):
            return
        with self._found.keeping_values():
            if loader is self._plan.loaders[-1]:
                seek_loader(self._monitor, self._cursor, loader)
            else:  # it has fewer batches than an epoch
                loader.seek(self._cursor.epoch)
