"""Which between-step actions are due. All ranks decide alike, from the step, the FormGroup order and rank 0's votes.

There is no I/O here, so the simulation runs this code too.
"""

from collections.abc import Sequence

from rankguard.proto import control_pb2 as pb
from rankguard.worker.step.cursor import Cursor


def last_saves(form: pb.FormGroup) -> list[int]:
    """What this rank's host has saved, as numbers for the ranks to exchange."""
    return [form.snapshot_step, form.checkpoint_step, form.checkpoint_commit]


class ActionSchedule:
    def __init__(self, schedule: pb.Schedule, saves_by_rank: Sequence[Sequence[int]], redo_until: int = -1) -> None:
        """`redo_until` is the step at which the state was found bad, if the job has gone back for that."""
        self._schedule = schedule
        # What one host lacks, all ranks save again. A step of -1 means that there is none.
        self._snapshot_step, checkpoint_step, self._checkpoint_commit = map(min, zip(*saves_by_rank, strict=True))
        self._checkpoint_step = max(checkpoint_step, 0)
        self._audit_step = max(self._snapshot_step, 0)
        self._redo_until = redo_until
        self._postponed = 0

    def due(self, step: int, requested: int, awaits_redo: bool = False) -> int:
        """The bits of the actions to run now. While replicas await a redone step, only a pause is not put off."""
        actions = requested | self._postponed | self._periodic(step)
        self._postponed = 0
        if 0 <= self._redo_until <= step:
            # This shows whether the difference comes back. If not, a later fault need not go back as far.
            actions |= pb.SNAPSHOT if self._schedule.snapshots else pb.AUDIT
            self._redo_until = -1
        if awaits_redo:
            self._postponed = pb.AUDIT
            if not actions & (pb.PAUSE | pb.PAUSE_BEFORE_END):
                self._postponed |= actions
                return pb.NO_ACTION
        return actions

    def needs_final_checkpoint(self, cursor: Cursor) -> bool:
        has_changed = cursor.step > self._checkpoint_step or cursor.changed_at > self._checkpoint_commit
        return self._schedule.final_checkpoint and has_changed

    def note_audit(self, step: int) -> None:
        self._audit_step = step

    def note_snapshot(self, step: int, commit_index: int, to_disk: bool) -> None:
        self._snapshot_step = step
        if to_disk:
            self._checkpoint_step = step
            self._checkpoint_commit = commit_index

    def _periodic(self, step: int) -> int:
        schedule = self._schedule
        actions = 0
        if _is_due(schedule.checkpoint_steps, self._checkpoint_step, step):
            actions |= pb.SAVE
        if _is_due(schedule.snapshot_steps, self._snapshot_step, step):
            actions |= pb.SNAPSHOT
        if self._snapshot_step < 0 and (schedule.snapshots or schedule.final_checkpoint):
            actions |= pb.SNAPSHOT  # the first one shows which values are normal
        if _is_due(schedule.audit_steps, self._audit_step, step):
            actions |= pb.SNAPSHOT  # what has passed an audit is where a later failure goes back to
        return actions


def _is_due(period: int, last: int, step: int) -> bool:
    """A period's end that a fault cut short is made up for."""
    return period != 0 and step // period > last // period
