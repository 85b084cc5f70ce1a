"""Keeps an eye on a job at work: deadlocks, hangs, stragglers, and saves that go by the clock."""

from collections.abc import Collection

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import events
from rankguard.supervisor.cluster.outbox import Outbox
from rankguard.supervisor.cluster.ranks import Rank
from rankguard.supervisor.detect.deadlock import DeadlockWatch
from rankguard.supervisor.detect.hangs import HangWatch
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.detect.stragglers import StragglerWatch
from rankguard.supervisor.policy.save_schedule import SaveSchedule


class Watchdog:
    def __init__(self, job: pb.JobSpec, outbox: Outbox) -> None:
        self.save_schedule = SaveSchedule(job.schedule)
        self._outbox = outbox
        self._deadlock = DeadlockWatch()
        self._hangs = HangWatch(job.hang_timeouts)
        self._stragglers = StragglerWatch()

    def tick(self, ranks: Collection[Rank], now: float, training: bool) -> list[Symptom]:
        """`training` is false until all ranks have resumed, and in a pause."""
        if symptom := self._deadlock.probe(ranks):
            return [symptom]
        if self._hangs.overdue(ranks) and not self._outbox.looking:
            self._outbox.probe(all_stacks=True)
        if not training:
            self._stragglers.restart()
            return []
        if orders := self.save_schedule.due(now):
            self._outbox.order(actions=pb.StepActions(bits=orders))
        for straggler in self._stragglers.probe(ranks, now):
            self._outbox.announce(events.straggler(straggler))
        return []

    def after_look(self, ranks: Collection[Rank]) -> list[Symptom]:
        limit = self._hangs.overdue(ranks)
        return self._hangs.culprits(ranks, limit) if limit else []

    def slowdowns(self) -> dict[int, float]:
        return self._stragglers.slowdowns()

    def note_broken(self) -> None:
        self._hangs.forget_stall()
        self._stragglers.restart()
