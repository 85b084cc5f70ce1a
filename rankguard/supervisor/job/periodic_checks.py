"""Runs the periodic checks on ranks that have a group: deadlocks, hangs, stragglers, and saves that are due."""

from collections.abc import Collection

from rankguard.common.quantities import format_duration
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import notices
from rankguard.supervisor.cluster.outbox import Outbox
from rankguard.supervisor.cluster.ranks import Rank
from rankguard.supervisor.detect.deadlock import DeadlockDetector
from rankguard.supervisor.detect.hangs import HangDetector
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.detect.stragglers import StragglerDetector
from rankguard.supervisor.job.grace_check import GraceCheck
from rankguard.supervisor.policy.save_schedule import SaveSchedule

_FIRST_REMINDER_SECONDS = 60.0  # of a wait for the disk; later ones come at twice the time of the last


class PeriodicChecks:
    def __init__(self, spec: pb.JobSpec, outbox: Outbox) -> None:
        self.save_schedule = SaveSchedule(spec.schedule)
        self.grace_check = GraceCheck()
        self._outbox = outbox
        self._has_warned_of_disk = False
        self._reminded_after = 0.0  # how long training had waited for the disk at the last reminder
        self._deadlock = DeadlockDetector()
        self._hangs = HangDetector(spec.hang_timeouts)
        self._stragglers = StragglerDetector()

    def tick(self, ranks: Collection[Rank], now: float, training: bool, step_seconds: float) -> Symptom | None:
        """`training` is false until all ranks have resumed, and in a pause."""
        if symptom := self._deadlock.check(ranks):
            return symptom
        is_overdue = self._hangs.overdue(ranks, self.save_schedule.is_disk_busy(now))
        self._remind_of_disk(self._hangs.disk_wait_seconds)
        seconds_left = 0.0 if is_overdue else self._hangs.seconds_left(now)
        if seconds_left is not None and not self._outbox.probing:
            self._outbox.probe(all_stacks=True, answer_after=seconds_left)
        if not training or any(rank.in_debugger for rank in ranks):
            self._stragglers.restart()
            return None
        self._check_saves(now, step_seconds)
        for straggler in self._stragglers.check(ranks, now):
            self._outbox.announce(notices.straggler(straggler))
        return None

    def hung_ranks(self, ranks: Collection[Rank]) -> list[Symptom]:
        """Call it when all agents have answered a probe. The job may have moved on meanwhile."""
        limit = self._hangs.overdue(ranks)
        return self._hangs.culprits(ranks, limit) if limit else []

    def slowdowns(self) -> dict[int, float]:
        return self._stragglers.slowdowns()

    def note_group_stopped(self) -> None:
        self._hangs.forget_stall()
        self._stragglers.restart()
        self.save_schedule.note_group_stopped()

    def _remind_of_disk(self, waited: float) -> None:
        if waited < self._reminded_after:
            self._reminded_after = 0.0
        if waited >= (2 * self._reminded_after or _FIRST_REMINDER_SECONDS):
            self._reminded_after = waited
            self._outbox.announce(
                notices.warning(
                    f"training has waited {format_duration(waited)} for the disk to take a checkpoint, and goes on "
                    "once it has; see to the file system of the checkpoints"
                )
            )

    def _check_saves(self, now: float, step_seconds: float) -> None:
        if actions := self.save_schedule.due(now, step_seconds):
            self._outbox.order(actions=pb.StepActions(bits=actions))
        if interval := self.save_schedule.new_interval():
            self._outbox.announce(notices.snapshot_interval(interval))
        if notice := self.grace_check.check(step_seconds):
            self._outbox.announce(notice)
        if self.save_schedule.is_disk_behind(now) and not self._has_warned_of_disk:
            self._has_warned_of_disk = True
            self._outbox.announce(
                notices.warning(
                    "the disk does not keep up with --checkpoint_every, so each checkpoint waits for the one before"
                )
            )
