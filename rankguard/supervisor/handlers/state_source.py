"""Where the next generation's state comes from: the ranks themselves, else a snapshot or a checkpoint."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rankguard.proto import control_pb2 as pb
from rankguard.proto.schedule import has_audits
from rankguard.state.disk.folder import age
from rankguard.supervisor import events
from rankguard.supervisor.cluster.hosts import Hosts
from rankguard.supervisor.cluster.outbox import Outbox, Poll
from rankguard.supervisor.cluster.ranks import Rank
from rankguard.supervisor.policy.repair_plan import RepairPlan, plan_repair


class SavedStateQuery:
    """Asks the agents what they have saved. Only answers to the last question count."""

    def __init__(self, hosts: Hosts, outbox: Outbox) -> None:
        self.question = pb.ListSaved()
        self.poll: Poll[pb.SavedList] | None = None
        self._serials = itertools.count(1)
        self._hosts = hosts
        self._outbox = outbox

    def ask(self, **question: Any) -> None:
        self.question, self.poll = pb.ListSaved(serial=next(self._serials), **question), Poll(self._outbox.assigned)
        self._outbox.order(list_saved=self.question)

    def note(self, agent: str, saved_list: pb.SavedList) -> None:
        if self.poll and saved_list.serial == self.question.serial:
            self.poll.note(agent, saved_list)

    @property
    def answers(self) -> Mapping[str, pb.SavedList] | None:
        return self.poll.answers if self.poll and self.poll.complete else None

    @property
    def lacks_hosts(self) -> bool:
        return bool(self._hosts.vacant_slots)

    def newest(self) -> RepairPlan:
        """The newest snapshot of which every rank file is on some host. A rank's own host serves before its buddy."""
        found: dict[tuple[int, str], dict[int, tuple[str, pb.HeldSnapshot]]] = defaultdict(dict)
        for agent, answer in (self.answers or {}).items():
            for held in answer.snapshots:
                rank_files = found[held.id, held.origin]  # hosts may have read different checkpoints, even of one name
                for rank_file in held.sizes:
                    if rank_file not in rank_files or agent == self._hosts.speaker(rank_file):
                        rank_files[rank_file] = agent, held
        for _, rank_files in sorted(found.items(), key=lambda item: item[0], reverse=True):
            if 0 in rank_files and len(rank_files) == rank_files[0][1].rank_files:
                places = [
                    pb.FileLocation(snapshot_server=self._hosts.snapshot_server(agent), size=held.sizes[rank_file])
                    for rank_file, (agent, held) in sorted(rank_files.items())
                ]
                saved = pb.SavedSnapshot(snapshot=rank_files[0][1], rank_files=places)
                saved.snapshot.sizes.clear()
                borrowed = any(agent != self._hosts.speaker(rank_file) for rank_file, (agent, _) in rank_files.items())
                return RepairPlan(saved.snapshot.commit_index, saved.snapshot.step, saved=saved, from_buddy=borrowed)
        return RepairPlan()


class StateSource:
    def __init__(self, job: pb.JobSpec, saved_query: SavedStateQuery, outbox: Outbox) -> None:
        self.rolling_back = False  # the ranks' own state is bad
        self.going_back = False  # saved state was chosen, and some ranks may have dropped theirs
        self.problem = ""  # why no checkpoint could be read
        self.formed: int | None = None  # the last generation, unless its state was found bad
        self._job = job
        self._saved_query = saved_query
        self._outbox = outbox
        self._warned: set[str] = set()

    def to_save(self, ranks: Collection[Rank], culprits: Collection[int]) -> RepairPlan:
        """What the stopped ranks of a job that is ending hold, if it is fit for a checkpoint."""
        plan = self._from_ranks(ranks, culprits)
        return RepairPlan() if plan.parted or self._fails_audit(plan) else plan

    def plan(self, ranks: Collection[Rank], culprits: Collection[int]) -> RepairPlan | None:
        """None while the agents look for saved state."""
        saved_query = self._saved_query
        if saved_query.poll is None:
            plan = self._from_ranks(ranks, culprits)
            if plan.parted:
                self._warn_once(events.parted(plan))
            # If no rank needs a copy, the ranks' own audit decides. A copy that is handed on would sway its majority.
            elif plan.commit_index and not (plan.transfers and self._fails_audit(plan)):
                if plan.unconfirmed:
                    self._warn_once(events.unconfirmed(plan))
                return plan
            saved_query.ask(from_disk=self.rolling_back and self._job.roll_back_to_checkpoint)
        if (answers := saved_query.answers) is None:
            return None
        self.problem = next((answer.error for answer in answers.values() if answer.error), "")
        names = {answer.loaded for answer in answers.values()}
        if len(names) > 1 and "" not in names:  # each host checks only its share of the files
            saved_query.ask(from_disk=True, no_newer=min(names, key=lambda name: age(Path(name))))
            return None
        if not ((plan := saved_query.newest()).commit_index or saved_query.question.from_disk):
            saved_query.ask(from_disk=True)
            return None
        if any(names) and not (plan.commit_index or self.problem):
            self.problem = _disagreement(names)
        self.going_back |= plan.commit_index > 0
        return plan

    def too_far_ahead(self, ranks: Collection[Rank], plan: RepairPlan) -> list[Rank]:
        """Those whose processes have trained objects, built outside the function, that the plan would not restore."""
        if plan.commit_index and not plan.saved:
            return []
        loops_restored = plan.saved.snapshot.loop + 1 if plan.saved else -1
        return [rank for rank in ranks if not rank.ready.pristine and rank.ready.loops_begun > loops_restored]

    def forget_answers(self) -> None:
        self._saved_query.poll = None

    def note_bad_state(self) -> None:
        self.rolling_back, self.formed = True, None

    def note_resumed(self, generation: int) -> None:
        """This may be heard only after the next stop. The steps since must not be thrown away then."""
        if generation == self.formed:
            self.rolling_back = self.going_back = False

    def _from_ranks(self, ranks: Collection[Rank], culprits: Collection[int]) -> RepairPlan:
        if self.rolling_back or self.going_back:
            return RepairPlan()
        return plan_repair({rank.number: rank.ready for rank in ranks}, culprits, has_audits(self._job.schedule))

    def _fails_audit(self, plan: RepairPlan) -> bool:
        if failed := bool(plan.diverged) and has_audits(self._job.schedule):
            self._warn_once(events.diverged(plan))
        return failed

    def _warn_once(self, notice: pb.Notice) -> None:
        if notice.sentence not in self._warned:
            self._warned.add(notice.sentence)
            self._outbox.announce(notice)


def _disagreement(names: Collection[str]) -> str:
    """`names` are those of the checkpoints that the hosts have read, with an empty one if some have found none."""
    if "" in names:
        return f"not all hosts find {max(names)}; they must all see the same checkpoints"
    return f"the hosts find different checkpoints of the name {max(names)}; they must all see the same one"
