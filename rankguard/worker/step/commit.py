"""The commits of one entry of the function: top, gate, commit. It knows what is intact at any moment.

top of N --- load, forward, backward --- gate --- update --- commit --- tail --- top of N+1
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from functools import partial

import xxhash

from rankguard.common.memory import available_memory
from rankguard.proto import control_pb2 as pb
from rankguard.state.format.local_state import FOLLOWS_DONOR, Effect, Leaves, Part, effect_between, effect_digest
from rankguard.state.format.tree import Gone, Packed, size_of
from rankguard.state.memory.copies import Copy
from rankguard.state.memory.local_buffers import Moment, Slots
from rankguard.worker.audit.auditor import Audits
from rankguard.worker.audit.corruption import Trust
from rankguard.worker.audit.replicas import Difference, Digests, compare
from rankguard.worker.frameworks.interface import Group, Objects
from rankguard.worker.monitor.base import Guard, Hold
from rankguard.worker.protected.items import Protected
from rankguard.worker.step import script_checks
from rankguard.worker.step.cursor import Cursor
from rankguard.worker.step.vote import NO_LENGTH, Exchange, Spiked, Vote, as_int64, check_agreement

_UPDATES = (pb.APPLY_STEP, pb.APPLY_WORK)
# Until its first updates have shown what they do, a small job is undone rather than started over.
_TRIAL_STEPS = 2
_TRIAL_BYTES = 256 << 20
_FREEZE_SHARE = 0.5  # of the host's free memory


class _VoteCut(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


class Ledger:
    def __init__(
        self,
        guard: Guard,
        group: Group,
        objects: Objects,
        protected: Protected,
        slots: Slots | None,
        exchange: Exchange,
    ) -> None:
        self.cursor = Cursor()
        self.audits = Audits(guard, protected, exchange)
        self.parts: list[Part] = [self.cursor, objects, protected, self.audits]
        self.mark = 0
        self.resumed_mark = 0
        self.exchange = exchange
        self.run_errands: Callable[[int, bool], None] = lambda orders, loop_ended: None
        self._orders = 0
        self._guard = guard
        self._group = group
        self._objects = objects
        self._protected = protected
        self._slots = slots
        self._intact = True
        self._undo: Copy | None = None  # of the mark before, while an update may have to be undone
        self._held: Callable[[], Copy] | None = None  # of this mark as at its top, for nothing, if state is immutable
        self._frozen: Copy | None = None  # of this mark, while code outside the loops may change live state
        self._suspect_update = False  # counts only if every rank has committed it
        self._saved: Leaves = {}
        self._effect: Effect = {}
        self._effect_digest = 0
        self._follows: Leaves = {}
        self._versions: dict[str, object] = {}
        self._state_bytes = 0
        self._collectives_at_gate = 0

    @property
    def leaves(self) -> Leaves:
        """This rank's own state, as last saved."""
        return self._saved

    @property
    def live_mark(self) -> int:
        """The mark whose state the script's objects hold, if they are known to hold one."""
        return self.mark if self._intact and not self.cursor.ended else 0

    @property
    def frozen(self) -> Copy | None:
        """The copy from the last loop's end, if there was room for it."""
        return self._frozen

    def resume(self, copy: Copy) -> None:
        self.mark, self._effect = copy.mark, copy.effect
        self.resumed_mark = copy.mark
        self._saved = self._save(self.mark, Moment.TOP)
        self.audits.resume(copy.digests)
        self._frozen = copy if self.cursor.ended else None
        if self._frozen:
            copy.detach()  # it may view a snapshot, whose memory will be used again

    def freeze(self) -> None:
        """At a loop's end. The code that follows runs again after a fault, so it must find the same state."""
        if self._slots:
            self._guard.hold, copy = Hold.GATE, self._copy()
            ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            if size_of(copy.items) * ranks_here < _FREEZE_SHARE * available_memory():
                copy.detach()
                self._frozen = copy

    def top(self, phase: pb.Phase) -> None:
        """Ends the tail. Whatever follows, up to the next gate, may be run again."""
        guard, before = self._guard, self._saved
        guard.hold = Hold.GATE
        self.audits.settle()
        self._saved = self._save(self.mark, Moment.TOP, unless=before)
        if guard.page.phase == pb.TAIL:
            script_checks.note_draws(
                guard, (name for name, data in before.items() if self._saved.get(name) != data), "after"
            )
        guard.page.step, orders, self._orders = self.cursor.step, self._orders, 0
        self.run_errands(orders, phase == pb.SETUP)
        if guard.drill:
            guard.drill.record(self, self._protected)
        if self._slots and (items := self._protected.hold()):
            self._held = partial(self._copy_of, items, self.cursor.step, self.cursor.loop)
        guard.collectives_at_top = self._group.collectives()[0]
        guard.page.waiting_in, guard.page.phase = 0, phase
        guard.hold = Hold.NONE
        guard.check()

    def gate(
        self,
        ballot: pb.Ballot,
        length: int = NO_LENGTH,
        works: int = 0,
        rounds: int = 0,
        bad_value: int = 0,
        spike: Spiked | None = None,
    ) -> None:
        """Returns once all ranks go on to the next mark, and the caller must then commit."""
        guard, group = self._guard, self._group
        if self._slots:
            self._objects.before_save()
        group.synchronize()
        if ballot != pb.START_LOOP:
            script_checks.note_changes_outside(guard, self._versions, self._protected.versions())
        items = self._items_to_compare(ballot)
        digests = {key: items[key].digests(replicated_only=True) for key in sorted(items)}
        vote = Vote(
            ballot,
            length,
            works,
            rounds,
            bad_value,
            self._effect_digest,
            as_int64(_digest_of(digests)),
            spike.position if spike else 0,
            self._protected.kin,
        )
        self._saved = self._save(self.mark + 1, Moment.VOTE)
        guard.hold = Hold.GATE
        guard.check()
        on_world, self._collectives_at_gate = group.collectives()
        guard.page.collectives = on_world - guard.collectives_at_top
        guard.page.ballot, guard.page.phase = ballot, pb.GATE
        vote = vote._replace(orders=guard.page.take_orders() | self.audits.orders())
        votes, error = self._poll(vote, items, digests, spike)
        self._orders |= votes[0].orders if votes else 0
        guard.pass_gate(self.mark + 1, error)
        guard.hold, guard.page.phase, guard.page.before_update = Hold.UPDATE, pb.UPDATE, 0
        personal = len({(vote.kin, vote.last_effect) for vote in votes}) > len({vote.kin for vote in votes})
        if personal and not self.cursor.update_is_personal:
            self.cursor.update_is_personal = True
            script_checks.note_personal_effect(guard, self._effect)
        self._undo = None
        if ballot in _UPDATES and self._needs_undo():
            with contextlib.suppress(Gone):
                undo = (self._held or self._copy)()
                undo.detach()
                self._undo = undo
        self._intact = False

    def commit(self) -> None:
        guard = self._guard
        if guard.drill and guard.page.ballot == pb.APPLY_STEP:
            guard.drill.after_update(self._protected)
        if self._slots:
            self._objects.before_save()
        self._group.synchronize()
        communicated = self._group.collectives()[1] != self._collectives_at_gate
        self._suspect_update = communicated and self._group.aborts_silently
        if communicated:
            guard.check_unaborted()
            if self._slots and not self.cursor.update_communicates:
                self.cursor.update_communicates = True
                if not self._objects.optimizer_communicates():  # the script could not move that one
                    script_checks.note_collective(guard)
        before, self._saved = self._saved, self._save(self.mark + 1, Moment.COMMIT)
        self._effect = effect_between(before, self._saved)
        self._effect_digest = as_int64(effect_digest(self._effect))
        self._protected.commit()
        self._versions = self._protected.versions()
        self.mark, self._frozen = self.mark + 1, None
        self._intact, self._held = True, None
        guard.page.mark, guard.page.phase = self.mark, pb.TAIL
        guard.hold = Hold.BRIEF
        script_checks.note_draws(guard, self._effect, "inside")

    def roll_call(self) -> None:
        """A vote that commits nothing: has every rank returned from the function?"""
        self._guard.hold = Hold.GATE
        self._guard.page.ballot, self._guard.page.phase = pb.RETURN, pb.GATE
        if error := self._poll(Vote(pb.RETURN), {}, {})[1]:
            raise error

    def muster(self, seconds: float) -> float:
        """Waits for all ranks, and returns the most that one of them gave. A paused job stays so through this."""
        rows = self.exchange([int(seconds * 1e6), self._guard.page.take_orders()])
        self._orders |= rows[0][1]
        return max(rows)[0] / 1e6

    def copies(self) -> list[Copy]:
        """The whole copies of shared state that this rank has. That of the current mark views live objects."""
        current = []
        with contextlib.suppress(Gone):
            if self.mark and (self._intact or (self._held and not self._undo)):
                current = [(self._intact and self._frozen) or (self._held or self._copy)()]
        return current + ([self._undo] if self._undo else [])

    def _poll(
        self, vote: Vote, items: dict[str, Packed], digests: Digests, spike: Spiked | None = None
    ) -> tuple[list[Vote], Exception | None]:
        """Raises what the votes show to be wrong. If the vote itself fails, others may still have passed."""
        try:
            votes = [Vote(*numbers) for numbers in self._exchange(vote)]
            check_agreement(votes, self._guard.rank, self.cursor.step, spike)
            differences = compare(digests, self._exchange) if len({vote.state for vote in votes}) > 1 else []
            if items or differences:
                self._check_replicas(vote.ballot, items, digests, differences)
        except _VoteCut as cut:
            return [], cut.error
        return votes, None

    def _check_replicas(
        self, ballot: int, items: dict[str, Packed], digests: Digests, differences: list[Difference]
    ) -> None:
        step = self.cursor.step
        if self._guard.schedule.audit_auto and (self.mark or not differences):
            trust = Trust.NEW if ballot == pb.START_LOOP or step <= _TRIAL_STEPS else Trust.FULL
            self.audits.judge(items, digests, differences, step, self._exchange, trust)
        # Data that comes to differ only later, as a copy of the best weights does, is no reason to end a long run.
        tensors = [key for key in items if step <= _TRIAL_STEPS and items[key].buffers]
        script_checks.check_replicas(self._guard, differences, self._protected.objects_among(items) + tensors, step)

    def _exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        try:
            return self.exchange(numbers)
        except Exception as error:
            raise _VoteCut(error) from None

    def _save(self, mark: int, moment: Moment, unless: Leaves | None = None) -> Leaves:
        leaves: Leaves = {}
        if self._slots:
            for part in self.parts:
                part.save(leaves)
            if leaves != unless:
                self._slots.write(mark, moment, leaves)
            if moment is not Moment.VOTE:
                self._follows = {name: data for name, data in leaves.items() if name.startswith(FOLLOWS_DONOR)}
        return leaves

    def _copy(self) -> Copy:
        return self._copy_of(self._protected.shared, self.cursor.step, self.cursor.loop)

    def _copy_of(self, read: Callable[[], dict[str, Packed]], step: int, loop: int) -> Copy:
        items = read()
        return Copy(
            mark=self.mark,
            step=step,
            loop=loop,
            items=items,
            digests={key: packed.digests() for key, packed in items.items()},
            notes=self._protected.notes(items),
            effect=self._effect,
            portable=not (self.cursor.update_is_personal or self._suspect_update),
            follows=self._follows,
            audited=self.audits.covered_among(items),
        )

    def _needs_undo(self) -> bool:
        cursor = self.cursor
        on_trial = cursor.step < _TRIAL_STEPS and self._state_bytes < _TRIAL_BYTES
        return bool(self._slots) and (cursor.update_communicates or cursor.update_is_personal or on_trial)

    def _compares_state(self, ballot: int) -> bool:
        """When items are new, and at steps 1, 2, 4, 8 and so on: replicas that drift apart do so early."""
        if not self._slots:
            return False
        if ballot == pb.START_LOOP:
            return self._protected.has_new_items()
        has_fixed_audits = self.audits.enabled and not self._guard.schedule.audit_auto
        return ballot == pb.APPLY_STEP and self.cursor.step.bit_count() == 1 and not has_fixed_audits

    def _items_to_compare(self, ballot: int) -> dict[str, Packed]:
        if not self._compares_state(ballot):
            return {}
        try:
            items = self._protected.shared(committed_only=False)
        except Gone:
            if self._guard.schedule.snapshot_steps != 1:
                script_checks.note_donation(self._guard)
            return {}
        self._protected.note_parts(items)
        if ballot == pb.START_LOOP:
            self._protected.note_never_finite(items)
        self._state_bytes = size_of(items)
        return items


def _digest_of(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode())
