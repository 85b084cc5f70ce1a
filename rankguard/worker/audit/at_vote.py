"""The comparisons of replicas that ride on a commit vote, to catch a script whose ranks do not keep the same state.

They are made when items are new, and at steps 1, 2, 4, 8 and so on, since replicas that drift apart do so early.
"""

from dataclasses import dataclass, field

import xxhash

from rankguard.proto import control_pb2 as pb
from rankguard.state.format.tree import ArrayLost, Packed, size_of
from rankguard.worker.audit.auditor import Auditor
from rankguard.worker.audit.corruption import Trust
from rankguard.worker.audit.replicas import Digests, compare, refuse_differences
from rankguard.worker.comm.exchange import Exchange, as_int64
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected

_FIRST_STEPS = 2  # until then, the script has yet to show that it keeps its items equal


@dataclass(frozen=True)
class ComparedState:
    """A rank's side of one comparison. It is empty at most votes."""

    items: dict[str, Packed] = field(default_factory=dict)
    digests: Digests = field(default_factory=dict)
    digest: int = 0  # of those digests
    step: int = 0
    trust: Trust = Trust.FULL


class VoteAudit:
    def __init__(self, monitor: Monitor, protected: Protected, auditor: Auditor, enabled: bool) -> None:
        self.state_bytes = 0  # at the last comparison
        self._monitor = monitor
        self._protected = protected
        self._auditor = auditor
        self._enabled = enabled

    def state_to_compare(self, vote_kind: int, step: int) -> ComparedState:
        items = self._read_items(vote_kind) if self._is_due(vote_kind, step) else {}
        digests = self._protected.digests(dict(sorted(items.items())), replicated_only=True)
        digest = as_int64(xxhash.xxh3_64_intdigest(repr(digests).encode()))
        trust = Trust.NEW if vote_kind == pb.START_LOOP or step <= _FIRST_STEPS else Trust.FULL
        return ComparedState(items, digests, digest, step, trust)

    def check(self, state: ComparedState, digests_differ: bool, is_first_commit: bool, exchange: Exchange) -> None:
        """Raises on every rank, or on none."""
        differences = compare(state.digests, exchange) if digests_differ else []
        if self._monitor.schedule.audit_auto and not (is_first_commit and differences):
            self._auditor.classify(state.items, state.digests, differences, state.step, exchange, state.trust)
        must_be_equal = self._protected.objects_among(state.items)
        # Data that comes to differ only later, as a copy of the best weights does, is no reason to end a long run.
        if state.step <= _FIRST_STEPS:
            must_be_equal += [key for key, packed in state.items.items() if packed.buffers]
        refuse_differences(differences, must_be_equal, state.step, self._monitor)

    def _is_due(self, vote_kind: int, step: int) -> bool:
        if not self._enabled:
            return False
        if vote_kind == pb.START_LOOP:
            return self._protected.has_new_items()
        has_fixed_audits = self._auditor.enabled and not self._monitor.schedule.audit_auto
        is_power_of_two = step.bit_count() == 1
        return vote_kind == pb.APPLY_STEP and is_power_of_two and not has_fixed_audits

    def _read_items(self, vote_kind: int) -> dict[str, Packed]:
        try:
            items = self._protected.shared(committed_only=False)
        except ArrayLost:
            if self._monitor.schedule.snapshot_steps != 1:
                self._monitor.advise(
                    "the step donates protected arrays, so nearly every fault takes the job back to its last "
                    "snapshot; set --snapshot_every=1 to lose at most one step, or do not donate them"
                )
            return {}
        self._protected.note_parts(items)
        if vote_kind == pb.START_LOOP:
            self._protected.note_never_finite(items)
        self.state_bytes = size_of(items)
        return items
