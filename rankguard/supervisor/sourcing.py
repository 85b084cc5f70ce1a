"""Where the next generation's state comes from: the ranks themselves, else a snapshot or a checkpoint."""

from collections.abc import Collection

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.outbox import Outbox
from rankguard.supervisor.plan import Plan, plan_repair
from rankguard.supervisor.ranks import Rank


class Sourcing:
    def __init__(self, job: pb.JobSpec, outbox: Outbox) -> None:
        self.rolling_back = False  # the ranks' own state is bad
        self.recalled: pb.Recalled | None = None  # holds until all ranks have resumed from it
        self._job = job
        self._outbox = outbox
        self._asked = False

    def from_ranks(self, ranks: Collection[Rank]) -> Plan:
        if self.rolling_back or (self.recalled and self.recalled.mark):
            return Plan()
        plan = plan_repair({rank.number: rank.ready for rank in ranks})
        # With audits on, state is handed on only if a second rank has the same.
        doubtful = plan.outvoted or plan.witnesses < min(2, len(ranks))
        return Plan() if doubtful and self._job.schedule.audit_steps else plan

    def plan(self, ranks: Collection[Rank]) -> Plan | None:
        """None while the agent looks for saved state."""
        if (plan := self.from_ranks(ranks)).mark:
            return plan
        if recalled := self.recalled:
            return Plan(recalled.mark, recalled.step, recalled=recalled.source)
        if not self._asked:
            self._asked = True
            self._outbox.order(
                recall=pb.Recall(prefer_checkpoint=self.rolling_back and self._job.roll_back_to_checkpoint)
            )
        return None

    def too_far_ahead(self, ranks: Collection[Rank], plan: Plan) -> list[Rank]:
        """Those whose processes have trained objects, built outside the function, that the plan would not restore."""
        if plan.mark and not plan.recalled:
            return []
        loops_restored = self.recalled.loop + 1 if self.recalled and plan.mark else -1
        return [rank for rank in ranks if not rank.ready.pristine and rank.ready.loops_begun > loops_restored]

    def note_resumed(self) -> None:
        self.rolling_back, self.recalled, self._asked = False, None, False
