"""When snapshots and checkpoints that go by the clock are due, and what interval the job's faults call for."""

import math
from dataclasses import dataclass

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import BACKLOG_SECONDS

_SNAPSHOT_SHARE = 0.005  # of the time, in which training waits for snapshots and for the audit before each
_SHORTEST_SNAPSHOT_SECONDS = 2.0
_LONGEST_SNAPSHOT_SECONDS = 600.0
_ORDER_SECONDS = 2.0  # for a tick to come, and for the order to reach rank 0
_BUSY_SECONDS = 2.5 * BACKLOG_SECONDS  # a host counts as busy for this long after it has said so
_LARGE_FACTOR = 2.0  # a new interval is announced if it differs by this factor, and by that many seconds
_LARGE_SECONDS = 60.0
_WRITER_SHARE = 0.25  # of the time that the disk may be busy under `auto`


@dataclass(frozen=True)
class CheckpointInterval:
    steps: int
    seconds: float
    save_seconds: float


@dataclass(frozen=True)
class SnapshotInterval:
    seconds: float
    stall_seconds: float


class SaveSchedule:
    def __init__(self, schedule: pb.Schedule) -> None:
        self.faults = 0
        self._schedule = schedule
        self._began: float | None = None
        self._snapshot_at = 0.0
        self._checkpoint_at = 0.0
        self._snapshot: pb.SaveResult | None = None  # the last of each, for its cost
        self._checkpoint: pb.SaveResult | None = None
        self._answered_at = 0.0  # `_snapshot_at`, when a host last told of a snapshot
        self._snapshot_busy_until = -math.inf
        self._disk_busy_until = -math.inf
        self._announced = 0.0  # the interval of snapshots

    def note_save_result(self, result: pb.SaveResult) -> None:
        if not result.on_disk:
            self._answered_at = self._snapshot_at
        if not result.stall_seconds:
            return
        last = self._snapshot
        if result.on_disk and not result.error:
            self._checkpoint = result
        elif not result.on_disk and not (
            last and 0 < last.commit_index == result.commit_index and last.stall_seconds > result.stall_seconds
        ):
            self._snapshot = result  # all ranks wait for the slowest host

    def note_backlog(self, backlog: pb.SaveBacklog, now: float) -> None:
        if backlog.disk:
            self._disk_busy_until = now + _BUSY_SECONDS
        else:
            self._snapshot_busy_until = now + _BUSY_SECONDS

    def note_group_stopped(self) -> None:
        """A snapshot that the fault has cut short is still due."""
        self._snapshot_at = self._answered_at

    def due(self, now: float, step_seconds: float = 0.0) -> int:
        """The StepAction that is due. Call it while the job trains.

        Training would wait for a host that is still busy with the last save, so that puts the next one off. An
        automatic snapshot is put off only up to the longest interval.
        """
        if self._began is None:
            self._began = self._snapshot_at = self._answered_at = self._checkpoint_at = now
        since_snapshot = now - self._snapshot_at
        # It is taken when the step ends. If steps take half of the interval, each gets one.
        latest = _LONGEST_SNAPSHOT_SECONDS - _ORDER_SECONDS - min(step_seconds, _LONGEST_SNAPSHOT_SECONDS / 2)
        is_overdue = self._is_automatic and since_snapshot >= latest
        if self._is_automatic and now < self._snapshot_busy_until and not is_overdue:
            return pb.NO_ACTION
        is_disk_free = not self.is_disk_busy(now)
        if is_disk_free and 0 < self._checkpoint_seconds(now - self._began) <= now - self._checkpoint_at:
            self._snapshot_at = self._checkpoint_at = now
            return pb.SAVE
        if is_overdue or 0 < self._snapshot_seconds() <= since_snapshot:
            self._snapshot_at = now
            return pb.SNAPSHOT
        return pb.NO_ACTION

    def new_interval(self) -> SnapshotInterval | None:
        """That of automatic snapshots: once it is first known, and after each large change."""
        if not (self._is_automatic and self._snapshot):
            return None
        seconds = self._snapshot_seconds()
        shorter, longer = sorted((seconds, self._announced))
        if shorter and longer < max(_LARGE_FACTOR * shorter, shorter + _LARGE_SECONDS):
            return None
        self._announced = seconds
        return SnapshotInterval(seconds, self._snapshot.stall_seconds)

    def is_disk_busy(self, now: float) -> bool:
        return now < self._disk_busy_until

    def is_disk_behind(self, now: float) -> bool:
        """Whether a write has put a checkpoint off for a whole period."""
        return self.is_disk_busy(now) and 0 < 2 * self._schedule.checkpoint_seconds < now - self._checkpoint_at

    def advice(self, ato_counts: pb.AtoCounts, step_seconds: float) -> CheckpointInterval | None:
        """Young's interval: it makes the time spent on saves equal to the work that faults undo."""
        cost = self._checkpoint or self._snapshot
        if not (cost and ato_counts.steps and step_seconds and ato_counts.faults >= max(ato_counts.threshold, 1)):
            return None
        steps = max(round(math.sqrt(2 * cost.stall_seconds * ato_counts.steps / (ato_counts.faults * step_seconds))), 1)
        return CheckpointInterval(steps, steps * step_seconds, cost.stall_seconds)

    @property
    def _is_automatic(self) -> bool:
        schedule = self._schedule
        return schedule.snapshots and not (schedule.snapshot_seconds or schedule.snapshot_steps)

    def _snapshot_seconds(self) -> float:
        if not self._is_automatic:
            return self._schedule.snapshot_seconds
        budgeted = self._snapshot.stall_seconds / _SNAPSHOT_SHARE if self._snapshot else 0.0
        return min(max(budgeted, _SHORTEST_SNAPSHOT_SECONDS), _LONGEST_SNAPSHOT_SECONDS)

    def _checkpoint_seconds(self, elapsed: float) -> float:
        cost = self._checkpoint or self._snapshot
        if not self._schedule.checkpoint_auto:
            return self._schedule.checkpoint_seconds
        if cost is None:
            return _SHORTEST_SNAPSHOT_SECONDS  # the first one measures the cost
        # With no fault so far, one is taken to be about to come.
        between_faults = elapsed / max(self.faults, 1)
        return max(math.sqrt(2 * cost.stall_seconds * between_faults), cost.work_seconds / _WRITER_SHARE)
