"""The step protocol: what a rank does before a step, at its commit vote, and at its commit.

prepare --- load, forward, backward --- vote --- update --- commit --- tail --- prepare
"""

import os
from collections.abc import Callable, Sequence
from functools import partial

from rankguard.common.memory import available_memory
from rankguard.proto import control_pb2 as pb
from rankguard.state.format.tree import Packed, size_of
from rankguard.state.memory.copies import StateCopy
from rankguard.state.memory.local_buffers import LocalBuffers, StepPoint
from rankguard.worker.audit.at_vote import ComparedState, VoteAudit
from rankguard.worker.audit.auditor import Auditor
from rankguard.worker.comm.exchange import Exchange
from rankguard.worker.frameworks.interface import Objects, ProcessGroups
from rankguard.worker.injection.drill_state import state_digests
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.phases import Phase, Trigger
from rankguard.worker.protected.items import Protected
from rankguard.worker.step import script_checks
from rankguard.worker.step.commit_state import CommitState
from rankguard.worker.step.cursor import Cursor
from rankguard.worker.step.local_state_saver import LocalStateSaver
from rankguard.worker.step.vote import Vote, check_agreement, effects_differ

_UPDATES = (pb.APPLY_STEP, pb.APPLY_WORK)
_LOOP_END_COPY_SHARE = 0.5  # of the host's free memory, for all of its ranks


class _ExchangeFailed(Exception):
    """Sets a broken connection apart from the errors that the votes show, which all ranks raise alike."""

    def __init__(self, error: Exception) -> None:
        self.error = error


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
        self.commits = CommitState(monitor.page, monitor.phases, self.cursor, self._view_live)
        self.saver = LocalStateSaver(local_buffers, [self.cursor, objects, protected, self.auditor])
        self.exchange = exchange
        self.run_actions: Callable[[int, bool], None] = lambda actions, loop_ended: None
        # What the script's code shows of the coming update, which may not have run yet. They are read at its vote.
        self.tail_may_write = False  # the code after the block can write found state
        self.effect_is_unproven = False  # that or the block can write a found variable that has yet to change
        self._monitor = monitor
        self._group = group
        self._objects = objects
        self._protected = protected
        self._is_supervised = local_buffers is not None
        self._vote_audit = VoteAudit(monitor, protected, self.auditor, enabled=self._is_supervised)
        self._actions = 0  # that rank 0's votes have asked for, and that have yet to run
        self._update_may_be_garbage = False  # then it counts only if every rank has committed it
        self._versions: dict[str, object] = {}
        self._collectives_at_vote = 0

    def resume(self, copy: StateCopy) -> None:
        """Goes on from the commit whose state the repair has restored."""
        self._monitor.phases.fire(Trigger.RESUME)
        self._reach(StepPoint.STEP_START)
        self.saver.resume(copy.commit_index, copy.effect)
        self.auditor.resume(copy.digests)
        self.commits.resume(copy)
        self._monitor.phases.fire(Trigger.DONE)

    def prepare(self, then: Trigger) -> None:
        """Ends the tail, and runs the between-step actions. What follows, up to the next vote, may be run again."""
        monitor = self._monitor
        after_tail = monitor.phases.current is Phase.TAIL
        loop_ended = then is Trigger.END_LOOP
        monitor.phases.fire(Trigger.NEXT)
        self._reach(StepPoint.STEP_START)
        if loop_ended and self._is_supervised:
            self._copy_at_loop_end()
        self.auditor.update_local_state()
        changed = self.saver.save_at_step_start(self.commits.index)
        if after_tail:
            script_checks.note_draws(monitor, changed, "after")
        monitor.page.step = self.cursor.step
        actions = self._actions
        self._actions = 0
        self.run_actions(actions, loop_ended)
        # A resumed state may hold what the broken step had set, such as its learning rate. The next shows any loss.
        if monitor.injector.drill and not self.commits.has_just_resumed:
            digests = state_digests(self.commits.index, self.cursor.step, self._protected, self.saver.state)
            monitor.injector.drill.folder.record_state(monitor.rank, digests)
        if self._is_supervised and (read_items := self._protected.pin()):
            self.commits.view_immutable = partial(self._view, read_items, self.cursor.step, self.cursor.loop)
        monitor.collectives_before_step, _ = self._group.collectives()
        monitor.page.waiting_in = 0
        monitor.phases.fire(then)
        monitor.check()

    def vote(self, vote: Vote, spike_message: str = "") -> None:
        """Returns once all ranks go on to the next commit index. The caller must then commit."""
        monitor = self._monitor
        next_index = self.commits.index + 1
        self._finish_device_work()
        self._reach(StepPoint.BEFORE_UPDATE)
        if vote.vote_kind != pb.START_LOOP:
            script_checks.note_changes_outside(monitor, self._versions, self._protected.versions())
        compared = self._vote_audit.state_to_compare(vote.vote_kind, self.cursor.step)
        self.saver.save_before_update(next_index)
        on_world, self._collectives_at_vote = self._group.collectives()
        monitor.page.collectives = on_world - monitor.collectives_before_step
        monitor.page.vote_kind = vote.vote_kind
        monitor.phases.fire(Trigger.VOTE)
        monitor.check()
        vote = vote._replace(
            last_effect=self.saver.effect_digest,
            state=compared.digest,
            same_structure=self._protected.same_structure,
            actions=monitor.page.take_actions() | self.auditor.actions_due_by_clock(),
        )
        votes, error = self._collect_votes(vote, compared, spike_message)
        if votes:
            self._actions |= votes[0].actions
        monitor.pass_vote(next_index, error)
        monitor.page.before_update = False
        if not self.cursor.update_is_rank_specific and effects_differ(votes):
            self.cursor.update_is_rank_specific = True
            script_checks.note_rank_specific_effect(monitor, self.saver.effect)
        may_undo = self._is_supervised and vote.vote_kind in _UPDATES
        self.commits.begin_update(keep_undo=may_undo and self.commits.needs_undo(self._vote_audit.state_bytes))

    def commit(self) -> None:
        monitor = self._monitor
        if monitor.page.vote_kind == pb.APPLY_STEP:
            monitor.injector.after_update(self._protected)
        self._finish_device_work()
        self._check_collectives_of_update()
        self._reach(StepPoint.AFTER_UPDATE)
        self.saver.save_after_update(self.commits.index + 1)
        self._protected.commit()
        self._versions = self._protected.versions()
        self.commits.commit()
        script_checks.note_draws(monitor, self.saver.effect, "inside")

    def final_vote(self) -> None:
        """A vote that commits nothing: has every rank returned from the function?"""
        self._monitor.page.vote_kind = pb.RETURN
        self._monitor.phases.fire(Trigger.RETURN)
        _, error = self._collect_votes(Vote(pb.RETURN), ComparedState())
        if error:
            raise error
        self._monitor.phases.fire(Trigger.PASS)

    def barrier(self, seconds: float) -> float:
        """Waits for all ranks, and returns the most seconds that one of them gave. A paused job stays paused."""
        rows = self.exchange([int(seconds * 1e6), self._monitor.page.take_actions()])
        microseconds, actions = zip(*rows, strict=True)
        self._actions |= actions[0]
        return float(max(microseconds)) / 1e6

    def _reach(self, point: StepPoint) -> None:
        if self._is_supervised:
            self.saver.before_save(point)

    def _finish_device_work(self) -> None:
        if self._is_supervised:
            self._objects.before_save()
        self._group.synchronize()

    def _collect_votes(
        self, vote: Vote, compared: ComparedState, spike_message: str = ""
    ) -> tuple[list[Vote], Exception | None]:
        """Raises what the votes show to be wrong. Returns a connection's error, since others may still have passed."""
        try:
            votes = [Vote(*numbers) for numbers in self._exchange_in_vote(vote)]
            check_agreement(votes, self._monitor.rank, self.cursor.step, spike_message)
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

    def _check_collectives_of_update(self) -> None:
        _, collectives = self._group.collectives()
        communicated = collectives != self._collectives_at_vote
        self._update_may_be_garbage = communicated and self._group.aborts_silently
        if not communicated:
            return
        self._monitor.check_unaborted()
        if self._is_supervised and not self.cursor.update_communicates:
            self.cursor.update_communicates = True
            if not self._objects.optimizer_communicates():  # the script could not move that collective
                script_checks.note_collective(self._monitor)

    def _copy_at_loop_end(self) -> None:
        """The code after a loop runs again after a fault, so it must find the same state."""
        copy = self._view_live()
        ranks_on_host = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if size_of(copy.items) * ranks_on_host < _LOOP_END_COPY_SHARE * available_memory():
            copy.detach()
            self.commits.at_loop_end = copy

    def _view_live(self) -> StateCopy:
        return self._view(self._protected.shared, self.cursor.step, self.cursor.loop)

    def _view(self, read_items: Callable[[], dict[str, Packed]], step: int, loop: int) -> StateCopy:
        items = read_items()
        return StateCopy(
            commit_index=self.commits.index,
            step=step,
            loop=loop,
            items=items,
            digests={key: packed.digests() for key, packed in items.items()},
            metadata=self._protected.metadata(items),
            effect=self.saver.effect,
            portable=not (self.cursor.update_is_rank_specific or self._update_may_be_garbage),
            follows=self.saver.follows,
            audited=self.auditor.covered_among(items),
        )
