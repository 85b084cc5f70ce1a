"""Audits: when one is due by the clock, which items it covers, and what all ranks conclude from it."""

import json
import time
from collections.abc import Container, Iterable, Mapping

from rankguard.errors import Corruption, PeerBadResult
from rankguard.faults.phrases import divergence
from rankguard.proto import control_pb2 as pb
from rankguard.proto.schedule import has_audits
from rankguard.state.format.local_state import FOLLOWS_DONOR, FOUND, LocalState
from rankguard.state.format.tree import Packed
from rankguard.worker.audit.corruption import Evidence, Trust, is_corruption
from rankguard.worker.audit.extent import Extent, measure_extent
from rankguard.worker.audit.replicas import Difference, Digests, compare, note_difference, refuse_differences
from rankguard.worker.comm.exchange import Exchange
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected

_SHARE_OF_TIME = 0.004  # the rest of 0.5% allows for an audit that is slower than the last
_SHORTEST_INTERVAL_SECONDS = 2.0
_ENTRY_NAME = FOLLOWS_DONOR + "audits"


class Auditor:
    """The audits of one attempt. As a LocalStateOwner, it keeps what they have shown about the items."""

    def __init__(self, monitor: Monitor, protected: Protected, exchange: Exchange) -> None:
        self.enabled = has_audits(monitor.schedule)
        self.redo_until = -1  # the step at which the state was found bad, if this attempt has gone back for that
        self.disputed: set[str] = set()  # items that differed at the recovery, and have not been compared since
        self.differing: set[str] = set()  # items that differ by the script's doing
        self._monitor = monitor
        self._schedule = monitor.schedule
        self._protected = protected
        self._exchange = exchange
        self._resumes_from_ranks = False
        self._due_at = time.monotonic() + (self._schedule.audit_seconds or _SHORTEST_INTERVAL_SECONDS)
        self._trained: set[str] = set()  # data whose arrays have changed, and stayed equal on all replicas
        self._last_arrays: dict[str, list[int]] = {}
        self._local_state: LocalState = {}

    def note_form(self, form: pb.FormGroup) -> None:
        if self._schedule.audit_auto and form.peers.world_size == 1:
            self.enabled = False
        self._resumes_from_ranks = not form.HasField("saved")
        self.redo_until = form.incident.step if form.incident.bad_state and self._schedule.audit_auto else -1
        self.disputed = set()
        self._last_arrays = {}

    def covered_among(self, keys: Iterable[str]) -> list[str]:
        """The items whose arrays are known to be the same on all replicas, unless one is corrupt."""
        if not self._schedule.audit_auto:  # the script has not said of found items that it keeps them equal
            return self._protected.audited_among(key for key in keys if not key.startswith(FOUND))
        keys = [key for key in keys if key not in self.differing]
        objects = self._protected.objects_among(keys)
        return [key for key in keys if key in objects or key in self._trained]

    def actions_due_by_clock(self) -> int:
        """For this rank's vote. Only rank 0's clock counts."""
        schedule = self._schedule
        if not self.enabled or self._monitor.rank != 0 or time.monotonic() < self._due_at:
            return pb.NO_ACTION
        if schedule.audit_seconds:
            return pb.SNAPSHOT
        # Automatic snapshots are audited, and their interval follows the cost of both.
        has_automatic_snapshots = schedule.snapshots and not (schedule.snapshot_steps or schedule.snapshot_seconds)
        return pb.AUDIT if schedule.audit_auto and not has_automatic_snapshots else pb.NO_ACTION

    def actions_for_step(self) -> int:
        """DDP does not average the gradients of a parameter that is unfrozen later, so replicas may differ at once."""
        is_asked = self.enabled and self._monitor.rank == 0
        return pb.AUDIT if is_asked and self._protected.objects.take_unfrozen() else pb.NO_ACTION

    def note_cost(self, seconds: float) -> None:
        """Audits that a snapshot calls for count too, so none goes by the clock while those use up the share."""
        now = time.monotonic()
        if self._schedule.audit_seconds:
            self._due_at = now + self._schedule.audit_seconds
        else:
            affordable_at = max(self._due_at, now) + seconds / _SHARE_OF_TIME
            self._due_at = max(affordable_at, now + _SHORTEST_INTERVAL_SECONDS)

    def resume(self, digests: Digests) -> None:
        if not self.enabled:
            return
        # A fault may have come when only some ranks had saved the last audit's findings.
        self.differing = _on_any_rank(self.differing, sorted(digests), self._exchange)
        if self._resumes_from_ranks:  # some may have run more of the broken step, and have set a learning rate
            self.disputed = {difference.key for difference in compare(digests, self._exchange)} - self.differing

    def run(self, items: Mapping[str, Packed], digests: Digests, step: int, trust: Trust) -> None:
        """Raises on every rank, or on none."""
        differences = compare(digests, self._exchange)
        self.classify(items, digests, differences, step, self._exchange, trust)
        warning = (
            "has come to differ between ranks, so audits leave it out, and a repaired rank gets a peer's; use "
            "rankguard.per_rank() or rankguard.per_group()"
        )
        for key in self.differing.intersection(items):
            if key.startswith(FOUND) or self._protected.items[key].is_state:
                note_difference(key, self._monitor, warning)
                self._monitor.count_as_inexact(key.removeprefix(FOUND))

    def check_undeclared(self, items: Mapping[str, Packed], step: int) -> None:
        """Before a snapshot. The replicas share the writing, which would mix models that have come to differ."""
        if self.enabled and not self.differing:
            return
        keys = self._protected.undeclared_among(items)
        if self.enabled:
            keys = [key for key in keys if key in self.differing]
        digests = {key: items[key].digests() if key in keys else {} for key in items}
        differences = compare(digests, self._exchange)
        refuse_differences(differences, digests, step, self._monitor)
        self.differing.update(difference.key for difference in differences)  # found ones, which are not refused

    def classify(
        self,
        items: Mapping[str, Packed],
        digests: Digests,
        differences: list[Difference],
        step: int,
        exchange: Exchange,
        trust: Trust,
    ) -> None:
        """Raises if one of the differences is corruption, and else remembers them as the script's doing."""
        new = [difference for difference in differences if difference.key not in self.differing]
        keys = sorted({difference.key for difference in new})
        # Ranks of different groups may hold other kinds of things under one name.
        covered = _on_any_rank(self.covered_among(keys), keys, exchange)
        if trust is Trust.FULL and not self._schedule.audit_auto:
            self._raise_if_any([difference for difference in new if difference.key in covered], step)
            self.differing.update(key for key in keys if key.startswith(FOUND))
            self.disputed = set()
            return
        objects = _on_any_rank(self._protected.objects_among(keys), keys, exchange)
        extents = [measure_extent(items[found.key], found, self._monitor.rank, exchange) for found in new]
        in_settings = {found.key for found, extent in zip(new, extents, strict=True) if extent is Extent.SETTINGS}
        corrupt = []
        for difference, extent in zip(new, extents, strict=True):
            evidence = Evidence(
                extent,
                replicas=len(difference.digests),
                has_majority=bool(difference.outliers),
                is_covered=difference.key in covered,
                is_object=difference.key in objects,
                in_redo=step <= self.redo_until,
                since_recovery=difference.key in self.disputed,
                beside_settings=bool(in_settings & objects),
            )
            if is_corruption(evidence, trust):
                corrupt.append(difference)
        self._raise_if_any(corrupt, step)
        if trust is not Trust.TRANSIENT:
            self.differing.update(keys)
            self.disputed = set()
            self._note_trained(digests)

    def update_local_state(self) -> None:
        """Call it between steps. In an update, the findings would count as that update's effect on this rank."""
        if self.differing or self._trained:
            self._local_state = {_ENTRY_NAME: json.dumps([sorted(self.differing), sorted(self._trained)]).encode()}

    def save(self, local_state: LocalState) -> None:
        local_state.update(self._local_state)

    def load(self, local_state: LocalState) -> None:
        self.differing, self._trained = map(set, json.loads(local_state.get(_ENTRY_NAME, b"[[], []]")))
        self.update_local_state()

    def _note_trained(self, digests: Digests) -> None:
        objects = self._protected.objects_among(digests)
        for key in self._protected.audited_among(digests):
            found = [arrays for ranks, (_, arrays) in digests[key].items() if len(ranks) != 1]
            if key not in objects and self._last_arrays.get(key, found) != found:
                self._trained.add(key)
            self._last_arrays[key] = found

    def _raise_if_any(self, corrupt: list[Difference], step: int) -> None:
        """One rank reports it: the first outlier, or rank 0 if there is no majority."""
        if not corrupt:
            return
        outliers = sorted({rank for difference in corrupt for rank in difference.outliers})
        keys = list(dict.fromkeys(difference.key for difference in corrupt))
        message = divergence(keys, outliers, step)
        if self._monitor.rank == min(outliers, default=0):
            raise Corruption(message, culprit_unknown=not outliers)
        raise PeerBadResult(message)


def _on_any_rank(chosen: Container[str], keys: list[str], exchange: Exchange) -> set[str]:
    """Those of the keys that some rank has chosen."""
    rows = exchange([int(key in chosen) for key in keys]) if keys else []
    return {key for key, *flags in zip(keys, *rows, strict=True) if any(flags)}
