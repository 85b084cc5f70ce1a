"""When snapshots and checkpoints that go by the clock are due, and what interval the job's faults call for."""

import math
from dataclasses import dataclass

from rankguard.proto import control_pb2 as pb

_SNAPSHOT_SHARE = 0.005  # of the time, at most, with the audit that comes before each
_SHORTEST_SNAPSHOT_SECONDS = 2.0
_WRITER_SHARE = 0.25  # of the time that the disk may be busy under `auto`


@dataclass(frozen=True)
class CheckpointInterval:
    steps: int
    seconds: float
    save_seconds: float


class SaveSchedule:
    def __init__(self, schedule: pb.Schedule) -> None:
        self.faults = 0
        self._schedule = schedule
        self._began: float | None = None
        self._snapshot_at = 0.0
        self._checkpoint_at = 0.0
        self._snapshot: pb.SaveResult | None = None  # the last of each, for its cost
        self._checkpoint: pb.SaveResult | None = None

    def note_save_result(self, result: pb.SaveResult) -> None:
        if not result.stall_seconds:
            return
        if not result.on_disk:
            self._snapshot = result
        elif not result.error:
            self._checkpoint = result

    def due(self, now: float) -> int:
        """The StepAction that is due. Call it while the job trains."""
        if self._began is None:
            self._began = self._snapshot_at = self._checkpoint_at = now
        if 0 < self._checkpoint_seconds(now - self._began) <= now - self._checkpoint_at:
            self._snapshot_at = self._checkpoint_at = now
            return pb.SAVE
        if 0 < self._snapshot_seconds() <= now - self._snapshot_at:
            self._snapshot_at = now
            return pb.SNAPSHOT
        return pb.NO_ACTION

    def advice(self, ato_counts: pb.AtoCounts, step_seconds: float) -> CheckpointInterval | None:
        """Young's interval: it makes the time spent on saves equal to the work that faults undo."""
        cost = self._checkpoint or self._snapshot
        if not (cost and ato_counts.steps and step_seconds and ato_counts.faults >= max(ato_counts.threshold, 1)):
            return None
        steps = max(round(math.sqrt(2 * cost.stall_seconds * ato_counts.steps / (ato_counts.faults * step_seconds))), 1)
        return CheckpointInterval(steps, steps * step_seconds, cost.stall_seconds)

    def _snapshot_seconds(self) -> float:
        schedule = self._schedule
        if schedule.snapshot_seconds or schedule.snapshot_steps or not schedule.snapshots:
            return schedule.snapshot_seconds
        last = self._snapshot or pb.SaveResult()
        return max(_SHORTEST_SNAPSHOT_SECONDS, (last.stall_seconds + last.work_seconds) / _SNAPSHOT_SHARE)

    def _checkpoint_seconds(self, elapsed: float) -> float:
        cost = self._checkpoint or self._snapshot
        if not self._schedule.checkpoint_auto:
            return self._schedule.checkpoint_seconds
        if cost is None:
            return _SHORTEST_SNAPSHOT_SECONDS  # the first one measures the cost
        # With no fault so far, one is taken to be about to come.
        between_faults = elapsed / max(self.faults, 1)
        return max(math.sqrt(2 * cost.stall_seconds * between_faults), cost.work_seconds / _WRITER_SHARE)
