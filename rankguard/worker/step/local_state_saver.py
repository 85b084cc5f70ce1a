"""Writes the rank-local state to the agent's memory at each point of a step, and notes what an update does to it."""

from collections.abc import Callable

from rankguard.state.format.local_state import (
    FOLLOWS_DONOR,
    Effect,
    LocalState,
    LocalStateOwner,
    effect_between,
    effect_digest,
)
from rankguard.state.memory.local_buffers import LocalBuffers, StepPoint
from rankguard.worker.comm.exchange import as_int64


class LocalStateSaver:
    """Without buffers, which is without `rankguard run`, it saves nothing."""

    def __init__(self, buffers: LocalBuffers | None, owners: list[LocalStateOwner]) -> None:
        self.owners = owners
        self.before_save: Callable[[StepPoint], None] = lambda point: None  # called before any state is read there
        self.state: LocalState = {}  # as last saved
        self.follows: LocalState = {}  # its entries under FOLLOWS_DONOR, as of the last commit or later
        self.effect: Effect = {}  # of the last update
        self.effect_digest = 0
        self._buffers = buffers

    def restore(self, local_state: LocalState) -> None:
        for owner in self.owners:
            owner.load(local_state)

    def resume(self, commit_index: int, effect: Effect) -> None:
        self.effect = effect
        self._save(commit_index, StepPoint.STEP_START)

    def save_at_step_start(self, commit_index: int) -> list[str]:
        """Returns the entries that have changed since the last save."""
        before = self.state
        self._save(commit_index, StepPoint.STEP_START, only_if_changed=True)
        return [name for name, data in before.items() if self.state.get(name) != data]

    def save_before_update(self, commit_index: int) -> None:
        self._save(commit_index, StepPoint.BEFORE_UPDATE)

    def save_after_update(self, commit_index: int) -> None:
        before = self.state
        self._save(commit_index, StepPoint.AFTER_UPDATE)
        self.effect = effect_between(before, self.state)
        self.effect_digest = as_int64(effect_digest(self.effect))

    def _save(self, commit_index: int, point: StepPoint, only_if_changed: bool = False) -> None:
        if not self._buffers:
            return
        state: LocalState = {}
        for owner in self.owners:
            owner.save(state)
        if not only_if_changed or state != self.state:
            self._buffers.write(commit_index, point, state)
        if point is not StepPoint.BEFORE_UPDATE:
            self.follows = {name: data for name, data in state.items() if name.startswith(FOLLOWS_DONOR)}
        self.state = state
