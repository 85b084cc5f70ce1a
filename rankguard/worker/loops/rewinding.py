"""Takes a rank that stays in its loop back to the commit that the job resumes from, in the script's live objects."""

from dataclasses import replace

from rankguard.errors import CannotStay
from rankguard.state.format.local_state import SAVED_RANKS, LocalState
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.loops.last_batches import LastBatches
from rankguard.worker.recovery.found_state import FoundState
from rankguard.worker.recovery.repair import Repair
from rankguard.worker.recovery.state_transfer import ResumeState
from rankguard.worker.step.commit import Committer
from rankguard.worker.step.cursor import Cursor


class Rewinder:
    def __init__(self, committer: Committer, repair: Repair, found: FoundState, last_batches: LastBatches) -> None:
        self.is_loading = False  # the loader was asked for batches, and has not given them
        self.must_seek = False
        self._committer = committer
        self._repair = repair
        self._found = found
        self._last_batches = last_batches
        self._intact: tuple[int, list[str]] = (0, [])

    def note_stop(self) -> None:
        """While the script's objects are as the broken step has left them."""
        if not self._repair.pending:
            self._intact = (self._committer.commits.index, self._committer.intact_keys())

    def restore(self, state: ResumeState, loop: int, resumable: ResumableLoader | None) -> None:
        """Raises CannotStay, and the objects may then be half restored."""
        cursor = Cursor()
        cursor.load(state.local_state)
        if state.user_folder or SAVED_RANKS in state.local_state:  # only a fresh set-up shows a script's edits
            raise CannotStay("the job goes back to a checkpoint")
        if cursor.loop != loop or cursor.ended:
            raise CannotStay("the job goes on outside the loop that this rank is in")
        commit_index = state.copy.commit_index
        after_loading = None if self.must_seek else self._last_batches.state_after_loading(commit_index)
        if after_loading is None:
            self._last_batches.drop()
            if resumable:
                self._rewind_loader(resumable, state.local_state)
        else:
            self._last_batches.offer_again(state.local_state)
            owners = self._committer.saver.owners
            owners.sort(key=lambda owner: owner is self._last_batches)
            state = replace(state, local_state=after_loading | state.copy.follows)
        intact_at, intact = self._intact
        if intact_at != commit_index or not state.is_own:
            intact = []
        self._intact = (commit_index, intact)
        self._repair.restore_in_place(state, intact)

    def _rewind_loader(self, resumable: ResumableLoader, local_state: LocalState) -> None:
        now: LocalState = {}
        resumable.save(now)
        if not (self.is_loading or self.must_seek or resumable.seeks_with_peers) and now.items() <= local_state.items():
            return
        if not resumable.can_go_back_to(local_state) or self._found.has_iterators_in_loader:
            raise CannotStay("its loader cannot go back, and the step's batches cannot be given again")
        self.is_loading = False
        self.must_seek = True
        resumable.close()
        resumable.load(local_state)
