"""What the loops and the repair ask of the state that the script has not named."""

from collections.abc import Callable, Iterable
from typing import Protocol

from rankguard.state.format.local_state import LocalState
from rankguard.worker.interpreter.bytecode import Uses


class FoundState(Protocol):
    # By path: the loop before which an object was made that only running that code again can make.
    made_between_loops: dict[str, int]

    def enter_loop(self, index: int, loader: object, replayed: Callable[[str], bool]) -> None:
        """On the script's stack, as a loop starts that really runs: before any state is restored, and before its vote.

        `replayed` tells whether a later attempt runs the code again that last assigned a root variable, such as
        `best`, `fit:best` or `__main__:BEST`.
        """

    def leave_loop(self) -> None:
        """The loop has ended, or was left."""

    def between_steps(self, step: int) -> None:
        """On all ranks, before each step is prepared."""

    def note_update(self, entering: bool) -> None:
        """The script enters the block of job.update(), or leaves it. The vote, or the commit, is yet to come."""

    def claim_items(self, keys: Iterable[str]) -> set[str]:
        """Protects the found items of a saved state. Returns the keys of those that the script no longer has."""

    def restore(self, local_state: LocalState) -> None:
        """After the protected items are restored, and before the callbacks."""

    def restore_again(self, local_state: LocalState) -> None:
        """After the loader has sought its position, which may have moved the script's counters."""

    def small_values(self) -> LocalState:
        """The entries as last captured, less the large ones."""

    def put_back(self, entries: LocalState) -> None:
        """Writes such entries into the variables of the script's frames on the stack, also from a trace function."""

    def written_by(self, uses: Uses, entries: LocalState) -> set[str]:
        """The names of those entries that code with these uses may write."""
