"""A rank's commit index, and which copies of its shared state are whole at any moment.

There is no I/O here, so the simulation runs this code too, with a stand-in for the copies.
"""

import contextlib
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from rankguard.proto.status_page import StatusPage
from rankguard.state.format.tree import ArrayLost
from rankguard.worker.phases import PhaseMachine, Trigger
from rankguard.worker.step.cursor import Cursor

# Until its first updates have shown what they do, a small job is undone rather than started over.
_TRIAL_STEPS = 2
_TRIAL_BYTES = 256 << 20
CHEAP_COPY_BYTES = 1 << 20  # of shared state


class Copy(Protocol):
    """What the decisions need of a StateCopy."""

    @property
    def commit_index(self) -> int: ...

    def detach(self) -> None: ...


C = TypeVar("C", bound=Copy)


class CommitState(Generic[C]):
    def __init__(
        self,
        page: StatusPage,
        phases: PhaseMachine,
        cursor: Cursor,
        view_live: Callable[[], C | None],
        changed_items: Callable[[], list[str]],
        complete: Callable[[C], None] = lambda copy: None,
        has_room_for: Callable[[C], bool] = lambda copy: True,
    ) -> None:
        """`view_live` returns a copy that views the script's objects until it is detached.

        `changed_items` are those changed since the commit. `view_live` returns None if one has no copy from before.
        `complete` adds to a copy what only a recovery needs.
        """
        self.index = 0
        self.resumed_index = 0
        self.view_immutable: Callable[[], C] | None = None  # the state as at this step's start, where that is free
        self.at_loop_end: C | None = None  # kept while code outside the loops may change the script's objects
        self._undo: C | None = None  # of the commit index before, while an update may have to be undone
        self._lacks_tail = False  # the update's tail counts as part of it, and has not ended
        self._page = page
        self._phases = phases
        self._cursor = cursor
        self._view_live = view_live
        self._changed_items = changed_items
        self._complete = complete
        self._has_room_for = has_room_for

    @property
    def live_index(self) -> int:
        """The commit index whose state the script's objects hold, or 0 if they are not known to hold one."""
        return self.index if self.is_whole and not (self._cursor.ended or self._changed_items()) else 0

    @property
    def has_just_resumed(self) -> bool:
        return self.index == self.resumed_index

    def resume(self, copy: C) -> None:
        self.index = copy.commit_index
        self.resumed_index = copy.commit_index
        self.view_immutable = None
        self.at_loop_end = None
        self._undo = None
        self._lacks_tail = False
        if self._cursor.ended:
            self.at_loop_end = copy
            copy.detach()  # it may view a snapshot, whose memory will be used again

    def needs_undo(self, state_bytes: int, may_lose_steps: bool) -> bool:
        """Whether a peer may be unable to finish this rank's update for it, if a fault cuts it short.

        `may_lose_steps` says the same of its tail, or of found state. Too many scripts have those to copy all state.
        """
        cursor = self._cursor
        on_trial = cursor.step < _TRIAL_STEPS and state_bytes < _TRIAL_BYTES
        is_cheap = may_lose_steps and state_bytes <= CHEAP_COPY_BYTES
        return cursor.update_communicates or cursor.update_is_rank_specific or on_trial or is_cheap

    def begin_update(self, keep_undo: bool) -> None:
        self._undo = None
        if keep_undo:
            with contextlib.suppress(ArrayLost):
                if (undo := self._view()) and self._has_room_for(undo):
                    undo.detach()
                    self._undo = undo
        self._phases.fire(Trigger.DONE)

    def commit(self, tail_counts: bool) -> None:
        self._lacks_tail = tail_counts
        self.at_loop_end = None
        self.view_immutable = None
        self.index += 1
        self._page.commit_index = self.index
        self._phases.fire(Trigger.COMMIT_BLOCK if tail_counts else Trigger.COMMIT)

    def end_tail(self) -> None:
        """The rank has saved its rank-local state at the next step's start."""
        self._lacks_tail = False

    def whole_copies(self) -> list[C]:
        """Newest first. That of the current commit index may view the script's objects."""
        copies = []
        is_whole = self.is_whole
        if is_whole and self.at_loop_end:
            copies.append(self.at_loop_end)
        elif self.index and (is_whole or (self.view_immutable and not self._undo)):
            with contextlib.suppress(ArrayLost):
                if copy := self._view():
                    copies.append(copy)
        if self._undo:
            copies.append(self._undo)
        for whole in copies:
            self._complete(whole)
        return copies

    def drop_copies(self) -> None:
        """The job has ended, and the script may need their memory."""
        self.at_loop_end = None
        self._undo = None

    @property
    def is_whole(self) -> bool:
        return self._phases.state_is_whole and not self._lacks_tail

    def _view(self) -> C | None:
        return self.view_immutable() if self.view_immutable else self._view_live()
