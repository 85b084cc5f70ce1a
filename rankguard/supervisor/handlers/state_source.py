"""Where the next generation's state comes from: the ranks themselves, else a snapshot, else a checkpoint."""

from collections.abc import Collection
from pathlib import Path

from rankguard.proto import control_pb2 as pb
from rankguard.proto.schedule import has_audits
from rankguard.state.disk.folder import age
from rankguard.supervisor import notices
from rankguard.supervisor.cluster.outbox import Outbox
from rankguard.supervisor.cluster.ranks import Rank
from rankguard.supervisor.job.saved_state_query import SavedStateQuery
from rankguard.supervisor.policy.repair_plan import RepairPlan, plan_repair


class StateSource:
    def __init__(self, spec: pb.JobSpec, saved_query: SavedStateQuery, outbox: Outbox) -> None:
        self.own_state_is_bad = False  # the ranks' own state is bad
        self.saved_state_chosen = False  # saved state was chosen, and some ranks may have dropped theirs
        self.problem = ""  # why no checkpoint could be read
        self.formed: int | None = None  # the last generation, unless its state was found bad
        self._spec = spec
        self._saved_query = saved_query
        self._outbox = outbox
        self._warned: set[str] = set()

    @property
    def awaits_answers(self) -> bool:
        return self._saved_query.poll is not None and not self._saved_query.poll.complete

    def plan(self, ranks: Collection[Rank], culprits: Collection[int]) -> RepairPlan | None:
        """None while the agents look for saved state."""
        if self._saved_query.poll is None:
            plan = self._from_ranks(ranks, culprits)
            if self._is_usable(plan):
                return plan
            self._saved_query.ask(from_disk=self.own_state_is_bad and self._spec.roll_back_to_checkpoint)
        return self._from_saved_state()

    def plan_to_save(self, ranks: Collection[Rank], culprits: Collection[int]) -> RepairPlan:
        """What the stopped ranks of a job that is ending hold, if it is fit for a checkpoint."""
        plan = self._from_ranks(ranks, culprits)
        return RepairPlan() if plan.undeclared_differing or self._fails_audit(plan) else plan

    def too_far_ahead(self, ranks: Collection[Rank], plan: RepairPlan) -> list[Rank]:
        """Those whose processes have trained objects, built outside the function, that the plan would not restore."""
        if plan.commit_index and not plan.saved:
            return []
        loops_restored = plan.saved.snapshot.loop + 1 if plan.saved else -1
        return [rank for rank in ranks if not rank.ready.pristine and rank.ready.loops_begun > loops_restored]

    def forget_answers(self) -> None:
        self._saved_query.poll = None

    def note_bad_state(self) -> None:
        self.own_state_is_bad = True
        self.formed = None

    def note_resumed(self, generation: int) -> None:
        """This may be heard only after the next stop. The steps since must not be thrown away then."""
        if generation == self.formed:
            self.own_state_is_bad = False
            self.saved_state_chosen = False

    def _from_ranks(self, ranks: Collection[Rank], culprits: Collection[int]) -> RepairPlan:
        if self.own_state_is_bad or self.saved_state_chosen:
            return RepairPlan()
        return plan_repair({rank.number: rank.ready for rank in ranks}, culprits, has_audits(self._spec.schedule))

    def _is_usable(self, plan: RepairPlan) -> bool:
        if plan.undeclared_differing:
            self._warn_once(notices.undeclared_differing(plan))
            return False
        # If no rank needs a copy, the ranks' own audit decides. A copy that is handed on would sway its majority.
        if not plan.commit_index or (plan.transfers and self._fails_audit(plan)):
            return False
        if plan.undeclared_only_copy:
            self._warn_once(notices.undeclared_only_copy(plan))
        return True

    def _from_saved_state(self) -> RepairPlan | None:
        query = self._saved_query
        if (answers := query.answers) is None:
            return None
        self.problem = next((answer.error for answer in answers.values() if answer.error), "")
        names = {answer.loaded for answer in answers.values()}
        if len(names) > 1 and "" not in names:  # each host checks only its share of the files
            query.ask(from_disk=True, no_newer=min(names, key=lambda name: age(Path(name))))
            return None
        plan = query.newest()
        if not (plan.commit_index or query.question.from_disk):
            query.ask(from_disk=True)
            return None
        if plan.commit_index:
            self.saved_state_chosen = True
        elif any(names) and not self.problem:
            self.problem = _disagreement(names)
        return plan

    def _fails_audit(self, plan: RepairPlan) -> bool:
        if not (plan.diverged and has_audits(self._spec.schedule)):
            return False
        self._warn_once(notices.diverged(plan))
        return True

    def _warn_once(self, notice: pb.Notice) -> None:
        if notice.sentence not in self._warned:
            self._warned.add(notice.sentence)
            self._outbox.announce(notice)


def _disagreement(names: Collection[str]) -> str:
    """`names` are those of the checkpoints that the hosts have read, with an empty one if some have found none."""
    if "" in names:
        return f"not all hosts find {max(names)}; they must all see the same checkpoints"
    return f"the hosts find different checkpoints of the name {max(names)}; they must all see the same one"
