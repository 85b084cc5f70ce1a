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
from rankguard.supervisor.policy.repair_plan import Plan, plan_repair


class Recalling:
    """Asks the agents what they have saved. Only answers to the last question count."""

    def __init__(self, hosts: Hosts, outbox: Outbox) -> None:
        self.question = pb.Recall()
        self.poll: Poll[pb.Recalled] | None = None
        self._serials = itertools.count(1)
        self._hosts = hosts
        self._outbox = outbox

    def ask(self, **question: Any) -> None:
        self.question, self.poll = pb.Recall(serial=next(self._serials), **question), Poll(self._outbox.seated)
        self._outbox.order(recall=self.question)

    def note(self, agent: str, recalled: pb.Recalled) -> None:
        if self.poll and recalled.serial == self.question.serial:
            self.poll.note(agent, recalled)

    @property
    def answers(self) -> Mapping[str, pb.Recalled] | None:
        return self.poll.answers if self.poll and self.poll.complete else None

    @property
    def lacks_hosts(self) -> bool:
        return bool(self._hosts.vacancies)

    def newest(self) -> Plan:
        """The newest snapshot of which every image is on some host. A rank's own host serves before its buddy."""
        found: dict[tuple[int, str], dict[int, tuple[str, pb.Held]]] = defaultdict(dict)
        for agent, answer in (self.answers or {}).items():
            for held in answer.snapshots:
                images = found[held.id, held.origin]  # hosts may have read different checkpoints, even of one name
                for image in held.sizes:
                    if image not in images or agent == self._hosts.speaker(image):
                        images[image] = agent, held
        for _, images in sorted(found.items(), key=lambda item: item[0], reverse=True):
            if 0 in images and len(images) == images[0][1].images:
                places = [
                    pb.Place(depot=self._hosts.depot(agent), size=held.sizes[image])
                    for image, (agent, held) in sorted(images.items())
                ]
                saved = pb.Saved(snapshot=images[0][1], images=places)
                saved.snapshot.sizes.clear()
                borrowed = any(agent != self._hosts.speaker(image) for image, (agent, _) in images.items())
                return Plan(saved.snapshot.mark, saved.snapshot.step, saved=saved, from_buddy=borrowed)
        return Plan()


class Sourcing:
    def __init__(self, job: pb.JobSpec, recalling: Recalling, outbox: Outbox) -> None:
        self.rolling_back = False  # the ranks' own state is bad
        self.going_back = False  # saved state was chosen, and some ranks may have dropped theirs
        self.problem = ""  # why no checkpoint could be read
        self.formed: int | None = None  # the last generation, unless its state was found bad
        self._job = job
        self._recalling = recalling
        self._outbox = outbox
        self._warned: set[str] = set()

    def to_save(self, ranks: Collection[Rank], culprits: Collection[int]) -> Plan:
        """What the stopped ranks of a job that is ending hold, if it is fit for a checkpoint."""
        plan = self._from_ranks(ranks, culprits)
        return Plan() if plan.parted or self._fails_audit(plan) else plan

    def plan(self, ranks: Collection[Rank], culprits: Collection[int]) -> Plan | None:
        """None while the agents look for saved state."""
        recalling = self._recalling
        if recalling.poll is None:
            plan = self._from_ranks(ranks, culprits)
            if plan.parted:
                self._warn_once(events.parted(plan))
            # If no rank needs a copy, the ranks' own audit decides. A copy that is handed on would sway its majority.
            elif plan.mark and not (plan.transfers and self._fails_audit(plan)):
                if plan.unconfirmed:
                    self._warn_once(events.unconfirmed(plan))
                return plan
            recalling.ask(from_disk=self.rolling_back and self._job.roll_back_to_checkpoint)
        if (answers := recalling.answers) is None:
            return None
        self.problem = next((answer.error for answer in answers.values() if answer.error), "")
        names = {answer.loaded for answer in answers.values()}
        if len(names) > 1 and "" not in names:  # each host checks only its share of the files
            recalling.ask(from_disk=True, no_newer=min(names, key=lambda name: age(Path(name))))
            return None
        if not ((plan := recalling.newest()).mark or recalling.question.from_disk):
            recalling.ask(from_disk=True)
            return None
        if any(names) and not (plan.mark or self.problem):
            self.problem = _disagreement(names)
        self.going_back |= plan.mark > 0
        return plan

    def too_far_ahead(self, ranks: Collection[Rank], plan: Plan) -> list[Rank]:
        """Those whose processes have trained objects, built outside the function, that the plan would not restore."""
        if plan.mark and not plan.saved:
            return []
        loops_restored = plan.saved.snapshot.loop + 1 if plan.saved else -1
        return [rank for rank in ranks if not rank.ready.pristine and rank.ready.loops_begun > loops_restored]

    def forget_answers(self) -> None:
        self._recalling.poll = None

    def note_bad_state(self) -> None:
        self.rolling_back, self.formed = True, None

    def note_resumed(self, generation: int) -> None:
        """This may be heard only after the next stop. The steps since must not be thrown away then."""
        if generation == self.formed:
            self.rolling_back = self.going_back = False

    def _from_ranks(self, ranks: Collection[Rank], culprits: Collection[int]) -> Plan:
        if self.rolling_back or self.going_back:
            return Plan()
        return plan_repair({rank.number: rank.ready for rank in ranks}, culprits, has_audits(self._job.schedule))

    def _fails_audit(self, plan: Plan) -> bool:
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
