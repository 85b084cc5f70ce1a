"""The commits of one entry of the function: top, commit vote, commit. It knows what is intact at any moment.

top of N --- load, forward, backward --- commit vote --- update --- commit --- tail --- top of N+1
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from functools import partial

import xxhash

from rankguard.common.memory import available_memory
from rankguard.proto import control_pb2 as pb
from rankguard.state.format.local_state import (
    FOLLOWS_DONOR,
    Effect,
    LocalState,
    LocalStateOwner,
    effect_between,
    effect_digest,
)
from rankguard.state.format.tree import ArrayLost, Packed, size_of
from rankguard.state.memory.copies import StateCopy
from rankguard.state.memory.local_buffers import LocalBuffers, StepPoint
from rankguard.worker.audit.auditor import Auditor
from rankguard.worker.audit.corruption import Trust
from rankguard.worker.audit.replicas import Difference, Digests, compare
from rankguard.worker.comm.exchange import Exchange
from rankguard.worker.frameworks.interface import Objects, ProcessGroups
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.phases import Phase, Trigger
from rankguard.worker.protected.items import Protected
from rankguard.worker.step import script_checks
from rankguard.worker.step.cursor import Cursor
from rankguard.worker.step.vote import NO_LENGTH, Spiked, Vote, as_int64, check_agreement

_UPDATES = (pb.APPLY_STEP, pb.APPLY_WORK)
# Until its first updates have shown what they do, a small job is undone rather than started over.
_TRIAL_STEPS = 2
_TRIAL_BYTES = 256 << 20
_FREEZE_SHARE = 0.5  # of the host's free memory


class _VoteCut(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


class Committer:
    def __init__(
        self,
        monitor: Monitor,
        group: ProcessGroups,
        objects: Objects,
        protected: Protected,
        local_buffers: LocalBuffers | None,
        exchange: Exchange,
    ) -> None:
        self.cursor = Cursor()
        self.audits = Auditor(monitor, protected, exchange)
        self.parts: list[LocalStateOwner] = [self.cursor, objects, protected, self.audits]
        self.commit_index = 0
        self.resumed_commit = 0
        self.exchange = exchange
        self.run_actions: Callable[[int, bool], None] = lambda orders, loop_ended: None
        self._orders = 0
        self._monitor = monitor
        self._group = group
        self._objects = objects
        self._protected = protected
        self._local_buffers = local_buffers
        self._phases = monitor.phases
        self._undo: StateCopy | None = None  # of the commit index before, while an update may have to be undone
        self._held: Callable[[], StateCopy] | None = (
            None  # of this commit index as at its top, for nothing, if state is immutable
        )
        self._frozen: StateCopy | None = (
            None  # of this commit index, while code outside the loops may change live state
        )
        self._suspect_update = False  # counts only if every rank has committed it
        self._saved: LocalState = {}
        self._effect: Effect = {}
        self._effect_digest = 0
        self._follows: LocalState = {}
        self._versions: dict[str, object] = {}
        self._state_bytes = 0
        self._collectives_at_vote = 0

    @property
    def local_state(self) -> LocalState:
        """This rank's own state, as last saved."""
        return self._saved

    @property
    def live_commit(self) -> int:
        """The commit index whose state the script's objects hold, if they are known to hold one."""
        return self.commit_index if self._phases.state_is_whole and not self.cursor.ended else 0

    @property
    def frozen(self) -> StateCopy | None:
        """The copy from the last loop's end, if there was room for it."""
        return self._frozen

    def resume(self, copy: StateCopy) -> None:
        self.commit_index, self._effect = copy.commit_index, copy.effect
        self.resumed_commit = copy.commit_index
        self._saved = self._save(self.commit_index, StepPoint.STEP_START)
        self.audits.resume(copy.digests)
        self._frozen = copy if self.cursor.ended else None
        if self._frozen:
            copy.detach()  # it may view a snapshot, whose memory will be used again

    def _freeze(self) -> None:
        """At a loop's end. The code that follows runs again after a fault, so it must find the same state."""
        if self._local_buffers:
            copy = self._copy()
            ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            if size_of(copy.items) * ranks_here < _FREEZE_SHARE * available_memory():
                copy.detach()
                self._frozen = copy

    def top(self, then: Trigger) -> None:
        """Ends the tail. Whatever follows, up to the next commit vote, may be run again."""
        monitor, before = self._monitor, self._saved
        after_tail = self._phases.current is Phase.TAIL
        loop_ended = then is Trigger.END_LOOP
        self._phases.fire(Trigger.NEXT)
        if loop_ended:
            self._freeze()
        self.audits.settle()
        self._saved = self._save(self.commit_index, StepPoint.STEP_START, unless=before)
        if after_tail:
            script_checks.note_draws(
                monitor, (name for name, data in before.items() if self._saved.get(name) != data), "after"
            )
        monitor.page.step, orders, self._orders = self.cursor.step, self._orders, 0
        self.run_actions(orders, loop_ended)
        if monitor.drill:
            monitor.drill.record(self, self._protected)
        if self._local_buffers and (items := self._protected.hold()):
            self._held = partial(self._copy_of, items, self.cursor.step, self.cursor.loop)
        monitor.collectives_at_top = self._group.collectives()[0]
        monitor.page.waiting_in = 0
        self._phases.fire(then)
        monitor.check()

    def vote(
        self,
        vote_kind: pb.VoteKind,
        length: int = NO_LENGTH,
        works: int = 0,
        rounds: int = 0,
        bad_value: int = 0,
        spike: Spiked | None = None,
    ) -> None:
        """Returns once all ranks go on to the next commit index, and the caller must then commit."""
        monitor, group = self._monitor, self._group
        if self._local_buffers:
            self._objects.before_save()
        group.synchronize()
        if vote_kind != pb.START_LOOP:
            script_checks.note_changes_outside(monitor, self._versions, self._protected.versions())
        items = self._items_to_compare(vote_kind)
        digests = {key: items[key].digests(replicated_only=True) for key in sorted(items)}
        vote = Vote(
            vote_kind,
            length,
            works,
            rounds,
            bad_value,
            self._effect_digest,
            as_int64(_digest_of(digests)),
            spike.position if spike else 0,
            self._protected.same_structure,
        )
        self._saved = self._save(self.commit_index + 1, StepPoint.BEFORE_UPDATE)
        on_world, self._collectives_at_vote = group.collectives()
        monitor.page.collectives = on_world - monitor.collectives_at_top
        monitor.page.vote_kind = vote_kind
        self._phases.fire(Trigger.VOTE)
        monitor.check()
        vote = vote._replace(orders=monitor.page.take_actions() | self.audits.orders())
        votes, error = self._poll(vote, items, digests, spike)
        self._orders |= votes[0].orders if votes else 0
        monitor.pass_vote(self.commit_index + 1, error)
        monitor.page.before_update = 0
        personal = len({(vote.same_structure, vote.last_effect) for vote in votes}) > len(
            {vote.same_structure for vote in votes}
        )
        if personal and not self.cursor.update_is_personal:
            self.cursor.update_is_personal = True
            script_checks.note_personal_effect(monitor, self._effect)
        self._undo = None
        if vote_kind in _UPDATES and self._needs_undo():
            with contextlib.suppress(ArrayLost):
                undo = (self._held or self._copy)()
                undo.detach()
                self._undo = undo
        self._phases.fire(Trigger.DONE)

    def commit(self) -> None:
        monitor = self._monitor
        if monitor.drill and monitor.page.vote_kind == pb.APPLY_STEP:
            monitor.drill.after_update(self._protected)
        if self._local_buffers:
            self._objects.before_save()
        self._group.synchronize()
        communicated = self._group.collectives()[1] != self._collectives_at_vote
        self._suspect_update = communicated and self._group.aborts_silently
        if communicated:
            monitor.check_unaborted()
            if self._local_buffers and not self.cursor.update_communicates:
                self.cursor.update_communicates = True
                if not self._objects.optimizer_communicates():  # the script could not move that one
                    script_checks.note_collective(monitor)
        before, self._saved = self._saved, self._save(self.commit_index + 1, StepPoint.AFTER_UPDATE)
        self._effect = effect_between(before, self._saved)
        self._effect_digest = as_int64(effect_digest(self._effect))
        self._protected.commit()
        self._versions = self._protected.versions()
        self._frozen = self._held = None
        self.commit_index += 1
        monitor.page.commit_index = self.commit_index
        self._phases.fire(Trigger.COMMIT)
        script_checks.note_draws(monitor, self._effect, "inside")

    def roll_call(self) -> None:
        """A vote that commits nothing: has every rank returned from the function?"""
        self._monitor.page.vote_kind = pb.RETURN
        self._phases.fire(Trigger.RETURN)
        if error := self._poll(Vote(pb.RETURN), {}, {})[1]:
            raise error
        self._phases.fire(Trigger.PASS)

    def muster(self, seconds: float) -> float:
        """Waits for all ranks, and returns the most that one of them gave. A paused job stays so through this."""
        rows = self.exchange([int(seconds * 1e6), self._monitor.page.take_actions()])
        self._orders |= rows[0][1]
        return max(rows)[0] / 1e6

    def copies(self) -> list[StateCopy]:
        """The whole copies of shared state that this rank has. That of the current commit index views live objects."""
        current = []
        with contextlib.suppress(ArrayLost):
            if self.commit_index and (self._phases.state_is_whole or (self._held and not self._undo)):
                current = [(self._phases.state_is_whole and self._frozen) or (self._held or self._copy)()]
        return current + ([self._undo] if self._undo else [])

    def _poll(
        self, vote: Vote, items: dict[str, Packed], digests: Digests, spike: Spiked | None = None
    ) -> tuple[list[Vote], Exception | None]:
        """Raises what the votes show to be wrong. If the vote itself fails, others may still have passed."""
        try:
            votes = [Vote(*numbers) for numbers in self._exchange(vote)]
            check_agreement(votes, self._monitor.rank, self.cursor.step, spike)
            differences = compare(digests, self._exchange) if len({vote.state for vote in votes}) > 1 else []
            if items or differences:
                self._check_replicas(vote.vote_kind, items, digests, differences)
        except _VoteCut as cut:
            return [], cut.error
        return votes, None

    def _check_replicas(
        self, vote_kind: int, items: dict[str, Packed], digests: Digests, differences: list[Difference]
    ) -> None:
        step = self.cursor.step
        if self._monitor.schedule.audit_auto and (self.commit_index or not differences):
            trust = Trust.NEW if vote_kind == pb.START_LOOP or step <= _TRIAL_STEPS else Trust.FULL
            self.audits.judge(items, digests, differences, step, self._exchange, trust)
        # Data that comes to differ only later, as a copy of the best weights does, is no reason to end a long run.
        tensors = [key for key in items if step <= _TRIAL_STEPS and items[key].buffers]
        script_checks.check_replicas(self._monitor, differences, self._protected.objects_among(items) + tensors, step)

    def _exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        try:
            return self.exchange(numbers)
        except Exception as error:
            raise _VoteCut(error) from None

    def _save(self, commit_index: int, point: StepPoint, unless: LocalState | None = None) -> LocalState:
        local_state: LocalState = {}
        if self._local_buffers:
            for part in self.parts:
                part.save(local_state)
            if local_state != unless:
                self._local_buffers.write(commit_index, point, local_state)
            if point is not StepPoint.BEFORE_UPDATE:
                self._follows = {name: data for name, data in local_state.items() if name.startswith(FOLLOWS_DONOR)}
        return local_state

    def _copy(self) -> StateCopy:
        return self._copy_of(self._protected.shared, self.cursor.step, self.cursor.loop)

    def _copy_of(self, read: Callable[[], dict[str, Packed]], step: int, loop: int) -> StateCopy:
        items = read()
        return StateCopy(
            commit_index=self.commit_index,
            step=step,
            loop=loop,
            items=items,
            digests={key: packed.digests() for key, packed in items.items()},
            metadata=self._protected.metadata(items),
            effect=self._effect,
            portable=not (self.cursor.update_is_personal or self._suspect_update),
            follows=self._follows,
            audited=self.audits.covered_among(items),
        )

    def _needs_undo(self) -> bool:
        cursor = self.cursor
        on_trial = cursor.step < _TRIAL_STEPS and self._state_bytes < _TRIAL_BYTES
        return bool(self._local_buffers) and (cursor.update_communicates or cursor.update_is_personal or on_trial)

    def _compares_state(self, vote_kind: int) -> bool:
        """When items are new, and at steps 1, 2, 4, 8 and so on: replicas that drift apart do so early."""
        if not self._local_buffers:
            return False
        if vote_kind == pb.START_LOOP:
            return self._protected.has_new_items()
        has_fixed_audits = self.audits.enabled and not self._monitor.schedule.audit_auto
        return vote_kind == pb.APPLY_STEP and self.cursor.step.bit_count() == 1 and not has_fixed_audits

    def _items_to_compare(self, vote_kind: int) -> dict[str, Packed]:
        if not self._compares_state(vote_kind):
            return {}
        try:
            items = self._protected.shared(committed_only=False)
        except ArrayLost:
            if self._monitor.schedule.snapshot_steps != 1:
                script_checks.note_donation(self._monitor)
            return {}
        self._protected.note_parts(items)
        if vote_kind == pb.START_LOOP:
            self._protected.note_never_finite(items)
        self._state_bytes = size_of(items)
        return items


def _digest_of(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode())
