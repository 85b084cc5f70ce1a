"""Audits: when one is due, which items it covers, and what all ranks conclude from it."""

import json
import time
from collections.abc import Container, Iterable, Mapping

from rankguard.errors import Corruption
from rankguard.faults.phrases import divergence
from rankguard.proto import control_pb2 as pb
from rankguard.proto.schedule import has_audits
from rankguard.state.format.local_state import FOLLOWS_DONOR, LocalState
from rankguard.state.format.tree import Packed
from rankguard.worker.audit.corruption import Evidence, Trust, is_corruption
from rankguard.worker.audit.extent import measure_extent
from rankguard.worker.audit.replicas import Difference, Digests, compare
from rankguard.worker.comm.exchange import Exchange
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected
from rankguard.worker.step import script_checks
from rankguard.worker.step.vote import PeerBadResult

_SHARE = 0.004  # of the time; the rest of 0.5% allows for an audit that is slower than the last
_SHORTEST_SECONDS = 2.0
_ENTRY_NAME = FOLLOWS_DONOR + "audits"


class Auditor:
    """One an entry. All ranks reach the same verdicts. As a LocalStateOwner, it keeps what they have shown about the items."""

    def __init__(self, monitor: Monitor, protected: Protected, exchange: Exchange) -> None:
        self.enabled = has_audits(monitor.schedule)
        self.redo_until = -1  # the step at which the state was found bad, if this entry has gone back for that
        self.disputed: set[str] = set()  # items that differed at the recovery, and have not been compared since
        self.differing: set[str] = set()  # items that differ by the script's doing
        self._monitor = monitor
        self._protected = protected
        self._exchange = exchange
        self._from_ranks = False
        self._due_at = time.monotonic() + (monitor.schedule.audit_seconds or _SHORTEST_SECONDS)
        self._trained: set[str] = set()  # data whose arrays have changed, and stayed equal on all replicas
        self._last_arrays: dict[str, list[int]] = {}
        self._local_state: LocalState = {}

    def note_form(self, form: pb.FormGroup) -> None:
        schedule = self._monitor.schedule
        self.enabled &= len(form.peers) > 1 or not schedule.audit_auto
        self._from_ranks = not form.HasField("saved")
        if form.incident.bad_state and schedule.audit_auto:
            self.redo_until = form.incident.step

    def covered_among(self, keys: Iterable[str]) -> list[str]:
        """The items whose arrays are known to be the same on all replicas, unless one is corrupt."""
        if not self._monitor.schedule.audit_auto:
            return self._protected.audited_among(keys)
        keys = [key for key in keys if key not in self.differing]
        objects = self._protected.objects_among(keys)
        return [key for key in keys if key in objects or key in self._trained]

    def orders(self) -> int:
        """The between-step action for this rank's vote, if an audit is due by the clock."""
        schedule = self._monitor.schedule
        # Automatic snapshots are audited, and their interval follows the cost of both.
        rides_on_snapshots = schedule.snapshots and not (schedule.snapshot_steps or schedule.snapshot_seconds)
        by_clock = schedule.audit_seconds or (schedule.audit_auto and not rides_on_snapshots)
        if not (self.enabled and by_clock) or self._monitor.rank or time.monotonic() < self._due_at:
            return 0
        return pb.SNAPSHOT if schedule.audit_seconds else pb.AUDIT

    def note_cost(self, seconds: float) -> None:
        """Audits that a snapshot calls for count too, so none goes by the clock while those use up the share."""
        now, period = time.monotonic(), self._monitor.schedule.audit_seconds
        affordable_at = max(self._due_at, now) + seconds / _SHARE
        self._due_at = now + period if period else max(affordable_at, now + _SHORTEST_SECONDS)

    def resume(self, digests: Digests) -> None:
        if not self.enabled:
            return
        # A fault may have struck between two ranks' saves of a verdict.
        self.differing = _on_any_rank(self.differing, sorted(digests), self._exchange)
        if self._from_ranks:  # some may have run more of the broken step than others, and have set a learning rate
            self.disputed = {difference.key for difference in compare(digests, self._exchange)} - self.differing

    def run(self, items: Mapping[str, Packed], digests: Digests, step: int, trust: Trust) -> None:
        """Raises on every rank, or on none."""
        differences = compare(digests, self._exchange)
        self.judge(items, digests, differences, step, self._exchange, trust)
        for key in self._protected.objects_among(self.differing.intersection(items)):
            script_checks.note_unequal_object(self._monitor, key)

    def judge(
        self,
        items: Mapping[str, Packed],
        digests: Digests,
        differences: list[Difference],
        step: int,
        exchange: Exchange,
        trust: Trust,
    ) -> None:
        """Raises if one of the differences is corruption, and else remembers them as the script's."""
        new = [difference for difference in differences if difference.key not in self.differing]
        keys = sorted({difference.key for difference in new})
        # Ranks of different groups may hold other kinds of things under one name.
        covered = _on_any_rank(self.covered_among(keys), keys, exchange)
        if trust is Trust.FULL and not self._monitor.schedule.audit_auto:
            self._raise_for([difference for difference in new if difference.key in covered], step)
            self.disputed = set()
            return
        objects = _on_any_rank(self._protected.objects_among(keys), keys, exchange)
        corrupt = []
        for difference in new:
            extent = measure_extent(items[difference.key], difference, self._monitor.rank, exchange)
            evidence = Evidence(
                extent,
                replicas=len(difference.digests),
                has_majority=bool(difference.odd),
                is_covered=difference.key in covered,
                is_object=difference.key in objects,
                in_redo=step <= self.redo_until,
                since_recovery=difference.key in self.disputed,
            )
            if is_corruption(evidence, trust):
                corrupt.append(difference)
        self._raise_for(corrupt, step)
        if trust is not Trust.PASSING:
            self.differing.update(keys)
            self.disputed = set()
            self._note_trained(digests)

    def settle(self) -> None:
        """Call it at a top: in an update, what was learnt would count as a rank's own doing."""
        if self.differing or self._trained:
            self._local_state = {_ENTRY_NAME: json.dumps([sorted(self.differing), sorted(self._trained)]).encode()}

    def save(self, local_state: LocalState) -> None:
        local_state.update(self._local_state)

    def load(self, local_state: LocalState) -> None:
        self.differing, self._trained = map(set, json.loads(local_state.get(_ENTRY_NAME, b"[[], []]")))
        self.settle()

    def _note_trained(self, digests: Digests) -> None:
        objects = self._protected.objects_among(digests)
        for key in self._protected.audited_among(digests):
            found = [arrays for ranks, (_, arrays) in digests[key].items() if len(ranks) != 1]
            if key not in objects and self._last_arrays.get(key, found) != found:
                self._trained.add(key)
            self._last_arrays[key] = found

    def _raise_for(self, differences: list[Difference], step: int) -> None:
        if differences:
            odd = sorted({number for difference in differences for number in difference.odd})
            message = divergence(list(dict.fromkeys(difference.key for difference in differences)), odd, step)
            is_reporter = self._monitor.rank == min(odd, default=0)
            raise Corruption(message, culprit_unknown=not odd) if is_reporter else PeerBadResult(message)


def _on_any_rank(chosen: Container[str], keys: list[str], exchange: Exchange) -> set[str]:
    """Those of the keys that some rank has chosen."""
    rows = exchange([int(key in chosen) for key in keys]) if keys else []
    return {key for key, *flags in zip(keys, *rows, strict=True) if any(flags)}
