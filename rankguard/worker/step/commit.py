"""The step protocol: what a rank does before a step, at its commit vote, and at its commit.

prepare --- load, forward, backward --- vote --- update --- commit --- tail --- prepare

The state of a commit index is that at the end of its tail. A tail that is not known to change state gets a record of
the rank-local state before it, so that it need not be finished. One that may change state is part of the update.

The host waits for the device at the vote. Elsewhere it does so only after a collective that an abort may have spoilt,
or to read rank-local state that has changed there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from rankguard.errors import UsageError
from rankguard.faults.phrases import left_loop
from rankguard.proto import control_pb2 as pb
from rankguard.state.format.local_state import MODES, LocalState
from rankguard.state.format.tree import ArrayLost, Packed, size_of
from rankguard.state.memory.copies import StateCopy
from rankguard.state.memory.local_buffers import LocalBuffers, StepPoint
from rankguard.worker.audit.at_vote import ComparedState, VoteAudit
from rankguard.worker.audit.auditor import Auditor
from rankguard.worker.comm.exchange import Exchange, UnequalRows
from rankguard.worker.frameworks.interface import Objects, ProcessGroups, Reading
from rankguard.worker.injection.drill_state import state_digests
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.phases import Trigger
from rankguard.worker.protected.items import Protected
from rankguard.worker.step import cost_warnings, room
from rankguard.worker.step.commit_state import CHEAP_COPY_BYTES, CommitState
from rankguard.worker.step.cursor import Cursor
from rankguard.worker.step.local_state_saver import LocalStateSaver
from rankguard.worker.step.observations import Observations, Observed
from rankguard.worker.step.shared_changes import SharedChanges
from rankguard.worker.step.vote import Vote, check_agreement, effects_differ, read_votes, without_repeats

_UPDATES = (pb.APPLY_STEP, pb.APPLY_WORK)
_TRAIN_OR_EVAL = (MODES + "modules", MODES + "wrappers")

T = TypeVar("T")
Judge = Callable[[Vote], tuple[Vote, str]]


class _ExchangeFailed(Exception):
    """Sets a broken connection apart from the errors that the votes show, which all ranks raise alike."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass
class _Update:
    """One commit, from its vote until the next has passed."""

    observed: Observed
    is_portable: bool = True  # as far as is known without a look at its effect
    has_block: bool = False
    code: object = None  # which of the script's blocks it is
    tail_counts: bool = False  # as part of the update
    is_in_tail: bool = False


class Committer:
    """The commits of one attempt."""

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
        self.auditor = Auditor(monitor, protected, exchange)
        self._changes = SharedChanges(protected)
        self.commits = CommitState(
            monitor.page,
            monitor.phases,
            self.cursor,
            self._view_live,
            self._changes.changed,
            self._add_digests,
            self._has_room_for_undo,
        )
        self._observations = Observations()
        self.saver = LocalStateSaver(
            local_buffers, [self.cursor, objects, protected, self.auditor, self._observations, monitor.inexact]
        )
        self.saver.report_to(monitor.note_inexact)
        self.exchange = exchange
        self.run_actions: Callable[[int, bool], bool] = lambda actions, loop_ended: False
        # Found state becomes a shared item between two steps, once all ranks have offered the same digest in a vote.
        self.offer_item: Callable[[], int] = lambda: 0
        self.add_offered_item: Callable[[], None] = lambda: None
        # What the script's code shows of the coming update, which may not have run yet. They are read at its vote.
        self.tail_may_write = False  # the code after the block can write found state
        self.effect_is_unproven = False  # that or the block can write a found variable that has yet to change
        self.copied_before_work: set[str] = set()  # small items that work may change, before it was seen to
        self._monitor = monitor
        self._group = group
        self._objects = objects
        self._protected = protected
        self._is_supervised = local_buffers is not None
        self._vote_audit = VoteAudit(monitor, protected, self.auditor, enabled=self._is_supervised)
        self._actions = 0  # that rank 0's votes have asked for, and that have yet to run
        self._has_agreed_on_item = False
        self._observed = Observed()  # of the step or the work that runs
        self._code: object = None  # names that in the job
        self._update = _Update(Observed())
        self._collectives = 0  # on all groups, as last counted

    def resume(self, copy: StateCopy) -> None:
        """Goes on from the commit whose state the repair has restored."""
        self._monitor.phases.fire(Trigger.RESUME)
        self._actions = 0
        self._has_agreed_on_item = False
        self._reach(StepPoint.STEP_START)
        self.saver.resume(copy.commit_index, copy.effect)
        self._update = _Update(Observed(equal_entries=list(copy.effect)), copy.portable)
        self._vote_audit.state_bytes = size_of(copy.items)
        self._changes.mark()
        self.auditor.resume(copy.digests)
        self.commits.resume(copy)
        self._monitor.phases.fire(Trigger.DONE)

    def intact_keys(self) -> list[str]:
        """After a stop: the shared items that still hold the state of the last commit."""
        if not self.commits.is_whole or self.commits.at_loop_end:
            return []
        changed = self._changes.changed()
        return [key for key in self._protected.committed_keys() if key not in changed]

    def prepare(self, then: Trigger) -> None:
        """Ends the tail, and runs the between-step actions. What follows, up to the next vote, may be run again."""
        monitor = self._monitor
        loop_ended = then is Trigger.END_LOOP
        monitor.phases.fire(Trigger.NEXT)
        if self._is_supervised:
            self._end_tail(is_last=loop_ended)
            if loop_ended:
                self._copy_at_loop_end()
        monitor.page.step = self.cursor.step
        actions = self._actions
        self._actions = 0
        if self.run_actions(actions, loop_ended):
            self._changes.mark()  # a callback may have swapped weights and back, which is not the step's doing
        if self._has_agreed_on_item and then is Trigger.BEGIN_STEP:
            self._has_agreed_on_item = False
            self.add_offered_item()
            self._changes.mark()
        # A resumed state may hold what the broken step had set, such as its learning rate. The next shows any loss.
        if monitor.injector.drill and not self.commits.has_just_resumed:
            digests = state_digests(self.commits.index, self.cursor.step, self._protected, self.saver.state)
            monitor.injector.drill.folder.record_state(monitor.rank, digests)
        if self._is_supervised:
            self._keep_start(then)
            self._group.note_writes()
            self._objects.note_step_start()
        monitor.collectives_before_step, _ = self._group.collectives()
        monitor.page.waiting_in = 0
        monitor.phases.fire(then)
        monitor.check()

    def vote(self, vote: Vote, values: Sequence[object] = (), judge: Judge | None = None) -> None:
        """Returns once all ranks go on to the next commit index. The caller must then commit.

        `judge` inspects the values, and gives the vote to cast and a message about a spike.
        """
        self._before_save()
        self._group.synchronize()
        if self._objects.reads_device:
            self._read(Reading(None, is_exact=True), partial(self._vote, vote, judge), values)
        else:
            self._vote(vote, judge)

    def commit(self) -> None:
        monitor = self._monitor
        update = self._update
        if monitor.page.vote_kind == pb.APPLY_STEP:
            monitor.injector.after_update(self._protected)
        self._before_save()
        if not self._objects.runs_ahead:
            self._group.synchronize()
        self._check_collectives_of_block()
        if self._objects.reads_device:
            place = (update.code, StepPoint.AFTER_UPDATE)
            self._read(Reading(place, follows_update=True, is_provisional=update.tail_counts), self._save_after_update)
        else:
            self._save_after_update()
        update.is_in_tail = update.has_block
        self._group.note_writes()
        self.commits.commit(update.tail_counts)

    def leave_loop(self, after_commit: bool) -> None:
        """The script has left its loop with break, in a step's tail or before its vote."""
        if after_commit:
            self._end_tail(is_last=True)
        self._copy_at_loop_end()
        self._group.note_writes()

    def read_after_loading(self, read: Callable[[], None]) -> None:
        """`read` reads the batches and the rank-local state."""
        if self._objects.reads_device:
            self._read(Reading((self._code, "loaded")), read)
        else:
            read()

    def check_local_state(self) -> None:
        """Before a snapshot: corrects the state that was last saved for any writes that it lacks."""
        if self._make_up_for_missed_write():
            self.saver.state = self.saver.read()
        self.saver.check()

    def last_items(self) -> dict[str, Packed] | None:
        """The shared state at the last commit. Where no copy of that was kept, as the script has changed it since."""
        for copy in self.commits.whole_copies():
            if copy.commit_index == self.commits.index:
                return copy.items
        try:
            return self._protected.shared() if self.commits.index else None
        except ArrayLost:
            return None

    def final_vote(self) -> None:
        """A vote that commits nothing: has every rank returned from the function?"""
        self._monitor.page.vote_kind = pb.RETURN
        self._monitor.phases.fire(Trigger.RETURN)
        _, error = self._collect_votes(Vote(pb.RETURN), ComparedState())
        if isinstance(error, UnequalRows):  # the others have gone on to an audit or a save
            raise UsageError(left_loop([self._monitor.rank], error.others))
        if error:
            raise error
        self._monitor.phases.fire(Trigger.PASS)

    def collectives_begun(self) -> int:
        return self._group.collectives()[1]

    def barrier(self, seconds: float) -> float:
        """Waits for all ranks, and returns the most seconds that one of them gave. A paused job stays paused."""
        rows = self.exchange([int(seconds * 1e6), self._monitor.page.take_actions()])
        microseconds, actions = zip(*rows, strict=True)
        self._actions |= actions[0]
        return float(max(microseconds)) / 1e6

    def _vote(self, vote: Vote, judge: Judge | None) -> None:
        monitor = self._monitor
        next_index = self.commits.index + 1
        has_block = self._is_supervised and vote.vote_kind in _UPDATES
        self._reach(StepPoint.BEFORE_UPDATE)
        vote, spike_message = judge(vote) if judge else (vote, "")
        if self._objects.reads_device:
            self._make_up_for_missed_write()
        if self._is_supervised and vote.vote_kind != pb.START_LOOP:
            self._observed.note_early(self._changes.changed())
        compared = self._vote_audit.state_to_compare(vote.vote_kind, self.cursor.step)
        offered_item = self.offer_item() if vote.vote_kind == pb.APPLY_STEP else 0
        self.saver.save_before_update(next_index)
        on_world, self._collectives = self._group.collectives()
        monitor.page.collectives = on_world - monitor.collectives_before_step
        monitor.page.vote_kind = vote.vote_kind
        monitor.phases.fire(Trigger.VOTE)
        monitor.check()
        actions = monitor.page.take_actions() | self.auditor.actions_due_by_clock()
        if vote.vote_kind == pb.APPLY_STEP:
            actions |= self.auditor.actions_for_step()
        is_first_step = vote.vote_kind == pb.APPLY_STEP and not self._observed.tail_has_run
        vote = vote._replace(
            last_effect=self.saver.effect_digest,
            last_block_effect=self.saver.block_digest,
            tail_counts=int(has_block and (self._observed.tail_changes_state or self.tail_may_write or is_first_step)),
            is_unproven=int(has_block and self.effect_is_unproven),
            state_bytes=self._vote_audit.state_bytes,
            state=compared.digest,
            offered_item=offered_item,
            same_structure=self._protected.same_structure,
            actions=actions,
        )
        votes, error = self._collect_votes(vote, compared, spike_message)
        if votes:
            self._actions |= votes[0].actions
        monitor.pass_vote(next_index, error)
        monitor.page.before_update = False
        self.saver.clear_doubt()
        if votes:
            self._compare_effects(votes)
        self._has_agreed_on_item = bool(offered_item and votes) and all(v.offered_item == offered_item for v in votes)
        self._begin_update(votes or [vote], has_block)

    def _save_after_update(self) -> None:
        self._reach(StepPoint.AFTER_UPDATE)
        self.saver.save_after_update(self.commits.index + 1, self._update.tail_counts)
        self._protected.commit()
        if self._is_supervised:
            self._changes.mark()

    def _read_at_step_start(self) -> tuple[LocalState, list[str]]:
        """The rank-local state, and the shared items that have changed since the commit."""
        self._reach(StepPoint.STEP_START)
        self.auditor.update_local_state()
        return self.saver.read(), self._changes.mark()

    def _read(self, reading: Reading, read: Callable[[], T], to_inspect: Sequence[object] = ()) -> T:
        """All that `read` reads of a device shares one copy."""
        try:
            self._objects.begin_reading(reading)
            self._objects.expect(to_inspect, to_inspect=True)
            if self._is_supervised:
                self._protected.expect_rank_local()
            return read()
        finally:
            self._objects.end_reading()

    def _reach(self, point: StepPoint) -> None:
        if self._is_supervised:
            self.saver.before_save(point)

    def _before_save(self) -> None:
        if self._is_supervised:
            self._objects.before_save()

    def _make_up_for_missed_write(self) -> bool:
        """Returns whether the last update or its tail has written to a device's memory unnoticed."""
        if not self._note_missed_write():
            return False
        self.saver.look_again()
        self.saver.check()
        self._changes.mark()
        return True

    def _note_missed_write(self) -> bool:
        """Gives the last commit up, if its saved state lacks a write to a device's memory. Returns whether it does."""
        if not self._objects.take_missed_write():
            return False
        self._update.observed.tail_changes_state |= self._update.has_block
        self.saver.give_up(self.commits.index)
        return True

    def _collect_votes(
        self, vote: Vote, compared: ComparedState, spike_message: str = ""
    ) -> tuple[list[Vote], Exception | None]:
        """Raises what the votes show to be wrong. Returns a connection's error, since others may still have passed."""
        try:
            votes = read_votes(self._exchange_in_vote(vote))
            check_agreement(votes, self._monitor.rank, self.cursor.step, spike_message)
            votes = without_repeats(votes)
            digests_differ = len({other.state for other in votes}) > 1
            if compared.items or digests_differ:
                is_first_commit = self.commits.index == 0
                self._vote_audit.check(compared, digests_differ, is_first_commit, self._exchange_in_vote)
        except _ExchangeFailed as failure:
            return [], failure.error
        return votes, None

    def _exchange_in_vote(self, numbers: Sequence[int]) -> list[list[int]]:
        try:
            return self.exchange(numbers)
        except Exception as error:
            raise _ExchangeFailed(error) from None

    def _compare_effects(self, votes: Sequence[Vote]) -> None:
        """Those of the update before this one."""
        self._update.observed.note_compared(self.saver.effect, effects_differ(votes))
        if not self.cursor.update_is_rank_specific and effects_differ(votes, in_block=True):
            self.cursor.update_is_rank_specific = True
            cost_warnings.note_rank_specific_effect(self._monitor, self.saver.effect)

    def _begin_update(self, votes: Sequence[Vote], has_block: bool) -> None:
        observed = self._observed if has_block else self._observations.of("other")
        is_unproven = any(vote.is_unproven for vote in votes)
        tail_counts = any(vote.tail_counts for vote in votes)
        # A fault may stop all ranks in a collective of the tail, so that none can finish it.
        may_lose_steps = is_unproven or observed.effects_differ or (tail_counts and observed.tail_communicates)
        state_bytes = max(vote.state_bytes for vote in votes)
        self.commits.begin_update(keep_undo=has_block and self.commits.needs_undo(state_bytes, may_lose_steps))
        self._group.note_writes()
        is_portable = not (is_unproven or (has_block and self.cursor.update_is_rank_specific))
        self._update = _Update(observed, is_portable, has_block, self._code if has_block else None, tail_counts)

    def _has_communicated(self) -> bool:
        """Since the vote, or the last call. A result may then be garbage, unless every rank has got as far."""
        before = self._collectives
        _, self._collectives = self._group.collectives()
        return self._collectives != before

    def _check_collectives_of_block(self) -> None:
        if not self._has_communicated():
            return
        if self._group.aborts_silently:
            self._update.is_portable = False
        self._group.synchronize()
        self._monitor.check_unaborted()
        if self._is_supervised and not self.cursor.update_communicates:
            self.cursor.update_communicates = True
            if not self._objects.optimizer_communicates():  # the script could not move that collective
                cost_warnings.note_collective(self._monitor)

    def _end_tail(self, is_last: bool) -> None:
        """Saves the rank-local state at the step's start, and notes what the tail has changed."""
        update = self._update
        may_be_garbage = False
        if update.is_in_tail and self._has_communicated():
            update.observed.tail_communicates = True
            may_be_garbage = self._group.aborts_silently
        if may_be_garbage:
            self._group.synchronize()
            self._monitor.check_unaborted()
        if self._objects.reads_device:
            reading = Reading((update.code, StepPoint.STEP_START), is_exact=is_last, follows_update=update.tail_counts)
            state, changed_items = self._read(reading, self._read_at_step_start)
        else:
            state, changed_items = self._read_at_step_start()
        has_changed = update.is_in_tail and bool(changed_items or self.saver.changes_in(state))
        if may_be_garbage and (has_changed or update.tail_counts):  # else the results have gone into no state
            update.is_portable = False
        update.observed.tail_has_run |= update.is_in_tail
        update.observed.tail_changes_state |= has_changed
        self._observations.update_local_state()
        self._observations.save(state)
        self.saver.save_at_step_start(self.commits.index, state, has_changed, has_changed and not update.tail_counts)
        update.is_in_tail = False
        self._group.note_writes()
        self.commits.end_tail()

    def _keep_start(self, then: Trigger) -> None:
        """Keeps what the coming step or work was seen to change before its vote."""
        name = f"work {self.cursor.due[0]}" if then is Trigger.BEGIN_WORK else "step"
        self._observed = self._observations.of(name)
        self._code = (self.cursor.loop, name)
        if read_items := self._protected.pin():
            step = self.cursor.step
            loop = self.cursor.loop
            self.commits.view_immutable = lambda: self._view(read_items(), step, loop)
        elif then is Trigger.BEGIN_WORK:
            # Weights that are swapped and back through `.data` leave no trace, so a small job copies all.
            is_small = self._vote_audit.state_bytes <= CHEAP_COPY_BYTES
            expected = self.copied_before_work.union(self._observed.early_items)
            self._changes.copy(self._protected.items if is_small else expected)
        elif then is Trigger.BEGIN_STEP and self._observed.early_items:
            cost_warnings.note_copies(self._monitor, self._changes.copy(self._observed.early_items))

    def _copy_at_loop_end(self) -> None:
        """The code after a loop runs again after a fault, so it must find the same state."""
        self._note_missed_write()
        copy = self._view(self._protected.shared(), self.cursor.step, self.cursor.loop)
        if room.has_room_for(copy.items):
            copy.digests = self._protected.digests(copy.items)
            copy.detach()
            self.commits.at_loop_end = copy

    def _has_room_for_undo(self, copy: StateCopy) -> bool:
        has_room = room.has_room_for_device_arrays(copy.items)
        if not has_room:
            cost_warnings.note_no_room_for_undo(self._monitor)
        return has_room

    def _view_live(self) -> StateCopy | None:
        if self._note_missed_write():
            return None
        if self._update.is_in_tail and self._has_tail_changed_state():
            self.saver.note_doubt(self.commits.index)
            return None
        items = self._changes.items_at_mark()
        return None if items is None else self._view(items, self.cursor.step, self.cursor.loop)

    def _add_digests(self, copy: StateCopy) -> None:
        if not copy.digests:
            recall = not self.commits.has_just_resumed  # a donor may have found a recalled hash wrong
            copy.digests = self._protected.digests(copy.items, recall=recall)

    def _has_tail_changed_state(self) -> bool:
        """For one that a fault has cut short. It may be validating, and would have set its modules back to training."""
        entries = self.saver.changes_in(self.saver.read())
        return bool(self._changes.changed()) or not all(name.startswith(_TRAIN_OR_EVAL) for name in entries)

    def _view(self, items: dict[str, Packed], step: int, loop: int) -> StateCopy:
        """It has no digests yet, which an undo copy would need in hardly any step."""
        update = self._update
        self._vote_audit.state_bytes = size_of(items)
        return StateCopy(
            commit_index=self.commits.index,
            step=step,
            loop=loop,
            items=items,
            metadata=self._protected.metadata(items),
            effect=self.saver.effect,
            portable=update.is_portable and update.observed.is_portable(self.saver.effect),
            follows=self.saver.follows,
            audited=self.auditor.covered_among(items),
        )
