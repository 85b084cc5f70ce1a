"""Finds the root cause of an incident.

A *symptom* is a fault as one rank shows it. That rank is a *culprit* if the fault is its own. If the fault may have its
cause elsewhere, as a broken link may, it is a *suspect*: it is blamed only if no culprit is found. The rest are
*bystanders*.
"""

from dataclasses import dataclass, field

from rankguard.faults.classify import may_come_from_elsewhere
from rankguard.faults.kinds import FaultKind, traits_of
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import Rank


@dataclass(frozen=True)
class Symptom:
    rank: Rank
    fault: pb.Fault
    dead: bool = False
    seen_from_outside: bool = False  # so the rank's log has no word of it
    why_final: str = ""  # the reason that the job ends with, if not even a restart of all ranks may follow

    @property
    def needs_new_process(self) -> bool:
        return self.dead or self.fault.sticky

    @property
    def is_missing_from_log(self) -> bool:
        """An agent logs only one line of what may be a bystander's error."""
        return self.seen_from_outside or (may_come_from_elsewhere(self.fault) and not self.dead)

    def incident(self) -> pb.Incident:
        return pb.Incident(
            kind=self.fault.kind,
            rank=-1 if self.fault.culprit_unknown else self.rank.number,
            host=self.rank.host,
            step=self.fault.step,
            message=self.fault.message,
            bad_state=self.fault.bad_state,
        )


@dataclass
class RootCause:
    """The symptoms seen between one group and the next."""

    culprits: list[Symptom] = field(default_factory=list)
    first_faults: dict[int, pb.Fault] = field(default_factory=dict)  # by rank
    is_solved: bool = False  # by an earlier controller
    stop_came_first: bool = False  # no fault led to it, so it is itself what breaks the links
    _suspects: list[Symptom] = field(default_factory=list)
    _blamed_kinds: set[str] = field(default_factory=set)
    _failed_ranks: set[int] = field(default_factory=set)

    def is_repeat(self, symptom: Symptom) -> bool:
        """Whether this rank has been part of the incident already, other than as a bystander."""
        return symptom.rank.number in self._failed_ranks

    def accuse(self, symptom: Symptom) -> bool:
        """Records a symptom, and says whether it makes its rank a culprit at once."""
        fault = symptom.fault
        self.first_faults.setdefault(symptom.rank.number, fault)
        is_repeat = self.is_repeat(symptom)
        if may_come_from_elsewhere(fault) and not is_repeat:
            if symptom.dead or not (fault.secondary and self.stop_came_first):
                self._suspects.append(symptom)
            if symptom.dead:
                self._failed_ranks.add(symptom.rank.number)
            return False
        if not fault.culprit_unknown:
            self._failed_ranks.add(symptom.rank.number)
        if fault.kind in self._blamed_kinds and not traits_of(fault.kind).blamed_on_each_rank and not is_repeat:
            return False
        self._blamed_kinds.add(fault.kind)
        self.culprits.append(symptom)
        return True

    def conclude(self) -> Symptom | None:
        """Once every rank is heard from: the culprit, if only communication errors were seen."""
        if self.culprits or self.is_solved or not self._suspects:
            return None
        self.culprits.append(min(self._suspects, key=_most_suspect_first))
        return self.culprits[0]


def _most_suspect_first(symptom: Symptom) -> tuple[bool, bool]:
    """An abort that gave no reason is more suspect than an error that says a peer is gone."""
    return symptom.fault.secondary, symptom.fault.kind == FaultKind.COMMUNICATION
