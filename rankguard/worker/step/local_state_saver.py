"""Writes the rank-local state to the agent's memory at each point of a step, and notes what an update does to it."""

from collections.abc import Callable

from rankguard.state.format.local_state import (
    FOLLOWS_DONOR,
    FOUND,
    Effect,
    KeepsEntries,
    LocalState,
    LocalStateOwner,
    NoteInexact,
    effect_between,
    effect_digest,
)
from rankguard.state.memory.copies import IN_DOUBT
from rankguard.state.memory.local_buffers import LocalBuffers, StepPoint
from rankguard.worker.comm.exchange import as_int64


class LocalStateSaver:
    """Without buffers, which is without `rankguard run`, it saves nothing."""

    def __init__(self, buffers: LocalBuffers | None, owners: list[LocalStateOwner]) -> None:
        self.owners = owners
        self.before_save: Callable[[StepPoint], None] = lambda point: None  # called before any state is read there
        self.look_again: Callable[[], None] = lambda: None  # after a missed write, at all that may have had it
        self.state: LocalState = {}  # as last saved
        self.effect: Effect = {}  # of the last update, and of its tail once that has ended
        self.effect_digest = 0
        self.block_digest = 0  # of what its block did, less what it did to found state
        self._buffers = buffers
        self._at_vote: LocalState = {}
        self._committed: LocalState = {}  # as saved at the last commit or later
        self._is_written = True  # whether the buffers have `state`
        self._doubted: tuple[int, LocalState] | None = None

    @property
    def follows(self) -> LocalState:
        """The entries under FOLLOWS_DONOR, as of the last commit or later."""
        return {name: data for name, data in self._committed.items() if name.startswith(FOLLOWS_DONOR)}

    def report_to(self, note_inexact: NoteInexact) -> None:
        for owner in self.owners:
            if isinstance(owner, KeepsEntries):
                owner.report_to(note_inexact)

    def check(self) -> None:
        """Corrects `state` for writes that the saves have missed. It reads every large entry, so it is slow."""
        state = dict(self.state)
        for owner in self.owners:
            if isinstance(owner, KeepsEntries):
                owner.check(state)
        self.state = state

    def restore(self, local_state: LocalState) -> None:
        for owner in self.owners:
            owner.load(local_state)

    def read(self) -> LocalState:
        state: LocalState = {}
        for owner in self.owners if self._buffers else ():
            owner.save(state)
        return state

    def changes_in(self, state: LocalState) -> list[str]:
        """The entries that differ from those last saved, less those that follow a donor's."""
        if state == self.state:
            return []
        changed = (name for name in state | self.state if state.get(name) != self.state.get(name))
        return [name for name in changed if not name.startswith(FOLLOWS_DONOR)]

    def resume(self, commit_index: int, effect: Effect) -> None:
        self.effect = effect
        self.effect_digest = 0
        self.block_digest = 0
        self._doubted = None
        self._save(commit_index, StepPoint.STEP_START, self.read())

    def save_before_update(self, commit_index: int) -> None:
        self._at_vote = self.read()
        self._save(commit_index, StepPoint.BEFORE_UPDATE, self._at_vote)

    def save_after_update(self, commit_index: int, tail_counts: bool) -> None:
        """If the tail counts as part of the update, the buffers keep the state from the vote until it has ended."""
        self._save(commit_index, StepPoint.AFTER_UPDATE, self.read(), write=not tail_counts)
        self.block_digest = self._note_effect(self._at_vote, self.state)

    def save_at_step_start(self, commit_index: int, state: LocalState, tail_changed: bool, in_doubt: bool) -> None:
        """With `in_doubt`, no recovery resumes at this commit index until `clear_doubt`."""
        if tail_changed:
            self._note_effect(_without_follows(self._at_vote), _without_follows(state))
        needs_write = not self._is_written or state != self.state
        self._save(commit_index, StepPoint.STEP_START, state, write=needs_write and not in_doubt)
        if in_doubt:
            self.note_doubt(commit_index)

    def note_doubt(self, commit_index: int) -> None:
        """The tail has changed state unforeseen, so a rank that was stopped in its own would not know what it lacks."""
        self._doubted = (commit_index, self.state)
        self._write(commit_index, StepPoint.STEP_START, self.state | {IN_DOUBT: b""})

    def give_up(self, commit_index: int) -> None:
        """The state that was saved for it lacks a write, so no recovery may ever resume there."""
        self.note_doubt(commit_index)
        self._doubted = None

    def clear_doubt(self) -> None:
        """All ranks have come to the end of their tails."""
        if self._doubted:
            commit_index, state = self._doubted
            self._doubted = None
            self._write(commit_index, StepPoint.STEP_START, state)

    def _note_effect(self, before: LocalState, after: LocalState) -> int:
        """Returns the digest of its part that is not on found state."""
        effect = effect_between(before, after)
        named = {name: change for name, change in effect.items() if not name.startswith(FOUND)}
        # Small values are often equal by chance, so a found one is never stated as a copy of another.
        found: Effect = {name: after.get(name) for name in sorted(effect.keys() - named.keys())}
        self.effect = named | found
        named_digest = as_int64(effect_digest(named))
        self.effect_digest = named_digest ^ as_int64(effect_digest(found)) if found else named_digest
        return named_digest

    def _save(self, commit_index: int, point: StepPoint, state: LocalState, write: bool = True) -> None:
        if write:
            self._write(commit_index, point, state)
        self._is_written = write or point is StepPoint.STEP_START
        if point is not StepPoint.BEFORE_UPDATE:
            self._committed = state
        self.state = state

    def _write(self, commit_index: int, point: StepPoint, state: LocalState) -> None:
        if self._buffers:
            self._buffers.write(commit_index, point, state)


def _without_follows(state: LocalState) -> LocalState:
    return {name: data for name, data in state.items() if not name.startswith(FOLLOWS_DONOR)}
