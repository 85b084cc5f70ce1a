"""What the loops and the repair ask of the state that the script has not named.

This base class finds none. It serves a job that runs without `rankguard run`, and so never recovers.
"""

import contextlib
from collections.abc import Callable, Container, Iterable, Mapping
from types import FrameType
from typing import TypeVar

from rankguard.state.format.local_state import LocalState
from rankguard.worker.interpreter.bytecode import Uses
from rankguard.worker.local_state.loader_position import ResumableLoader

T = TypeVar("T")


class FoundState:
    def __init__(self) -> None:
        # By path: the loop before which an object was made that only running that code again can make.
        self.made_between_loops: dict[str, int] = {}

    @property
    def is_empty(self) -> bool:
        return True

    @property
    def has_iterators_in_loader(self) -> bool:
        """Whether the loop's loader has advanced iterators that the script's variables hold."""
        return False

    # The attempt

    def enter(self) -> None:
        """Before the function is called."""

    def ignore(self, names: Iterable[str]) -> None:
        """For job.ignore()."""

    def ignores(self, loader: object) -> bool:
        """Whether job.ignore() has named a variable that holds this loader or its dataset."""
        return False

    def note_position_read(self) -> None:
        """For job.step and job.epoch."""

    def note_work(self, function: object) -> None:
        """For job.every()."""

    def watch(self, objects: Mapping[str, object]) -> None:
        """For a trainer's objects, by name."""

    def call_once(self, function: Callable[[], T]) -> T:
        """For job.once()."""
        return function()

    def needs_new_process(self) -> bool:
        """After a fault: whether something outside the function has changed that cannot be put back."""
        return False

    def unhook(self) -> None:
        """The function has returned. Its variables are let go of, so that its files are closed."""

    def opaque_values(self) -> list[object]:
        """Such as files. Hold them through a collection, which could close a file before the buffer around it."""
        return []

    def close(self) -> None:
        """The function has failed."""

    # Its loops

    def enter_loop(self, index: int, resumable: ResumableLoader | None, replayed: Callable[[str], bool]) -> None:
        """On the script's stack, as a loop starts that really runs: before any state is restored, and before its vote.

        `replayed` tells whether a later attempt runs the code again that last assigned a root variable, such as
        `best`, `fit:best` or `__main__:BEST`.
        """

    def leave_loop(self) -> None:
        """The loop has ended, or was left."""

    def note_loading(self, resumable: ResumableLoader) -> None:
        """The loop's loader has given batches, or has sought its position. It may have advanced found iterators."""

    def capture_after_loading(self) -> None:
        """Brings the entries up to date with what the loader has done."""

    def with_callees(self, uses: Uses) -> Uses:
        """With those of the script's functions that such code may call."""
        return uses

    def note_first_iteration(self, frame: FrameType, variables: Mapping[str, bool], uses: Uses) -> None:
        """After `enter_loop`: the code since this frame's outer loop began is no set-up, and may not run again.

        It has these `uses`, and assigns the `variables`; each with whether it had no value before the loop.
        """

    def read_after_outer_loop(self, live: Iterable[str], assigned: Container[str]) -> LocalState | None:
        """The entries as the innermost frame leaves an outer loop, or None if they do not stand for all that it did.

        `live` are the frame's variables that may still be read, and `assigned` the names that the loop assigns.
        """
        return None

    def note_update(self, entering: bool) -> None:
        """The script enters the block of job.update(), or leaves it. The vote, or the commit, is yet to come."""

    # Restoring

    def claim_items(self, keys: Iterable[str]) -> set[str]:
        """Protects the found items of a saved state. Returns the keys of those that the script no longer has."""
        return set(keys)

    def restore(self, local_state: LocalState) -> None:
        """After the protected items are restored, and before the callbacks."""

    def rewind(self, local_state: LocalState, items_have_changed: bool) -> None:
        """`restore` for values that have gone on since. Raises CannotStay if one of them cannot go back."""

    def keeping_values(self) -> contextlib.AbstractContextManager[None]:
        """Undoes what the block does to them. A loader that seeks its position may move the script's counters."""
        return contextlib.nullcontext()

    def small_values(self) -> LocalState:
        """The entries as last captured, less the large ones."""
        return {}

    def put_back(self, entries: LocalState) -> None:
        """Writes such entries into the variables of the script's frames on the stack, also from a trace function."""

    def written_by(self, uses: Uses, entries: LocalState) -> set[str]:
        """The names of those entries that code with these uses may write."""
        return set()
