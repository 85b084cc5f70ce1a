"""Loads the state that the job resumes from into the script's new objects, as the function runs again."""

import contextlib
import os
import time
from collections.abc import Callable

from rankguard.errors import UsageError
from rankguard.proto import control_pb2 as pb
from rankguard.state.format.local_state import RESIZED, SAVED_RANKS
from rankguard.worker.callbacks import CallbackRunner
from rankguard.worker.frameworks.interface import Objects
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected
from rankguard.worker.protected.restore import load_saved_item, restore_items, verify_restored
from rankguard.worker.recovery.state_transfer import ResumeState
from rankguard.worker.step.commit import Committer


class Repair:
    """At a first start there is no state, and this only reports the stages."""

    def __init__(
        self,
        state: ResumeState | None,
        monitor: Monitor,
        callbacks: CallbackRunner,
        objects: Objects,
        protected: Protected,
        committer: Committer,
        on_resumed: Callable[[], None],
    ) -> None:
        self.pending = True
        self.saved_ranks = 0  # unless the state is from a checkpoint
        self.resized = False
        self._state = state
        self._monitor = monitor
        self._callbacks = callbacks
        self._objects = objects
        self._protected = protected
        self._committer = committer
        self._on_resumed = on_resumed
        self._has_restored = False
        self._entered_at = time.monotonic()
        self._restore_seconds = 0.0
        if state:
            self.saved_ranks = int(state.local_state.get(SAVED_RANKS, 0))
            self.resized = RESIZED in state.local_state
            committer.cursor.load(state.local_state)

    def restore(self, keys: list[str]) -> None:
        """Fills the items that protect() has just been given."""
        if not self.pending:
            return
        began = time.monotonic()
        if state := self._state:
            # Code between the loops may have to reshape an item first, with add_param_group say. Then the
            # load fails here, and is tried again when the loop resumes, where a failure counts.
            for key in keys:
                with contextlib.suppress(ValueError, KeyError, RuntimeError):
                    self._read_saved(state, key)
                    restore_items(self._protected, state.copy, [key])
            self._protected.load(state.local_state)
            self._objects.load(state.local_state)
        if not self._has_restored:
            self._has_restored = True
            if state and state.user_folder:
                self._callbacks.call_for_action("on_load", "load", state.copy.step, state.user_folder)
            self._callbacks.call_for_incident("on_repair")
            self._monitor.report_stage(pb.REPAIR)
        self._restore_seconds += time.monotonic() - began

    def resume(self, fit_position: Callable[[], None] = lambda: None) -> None:
        """The function has come to the loop that it goes on with. `fit_position` runs once all state is loaded."""
        setup_seconds = time.monotonic() - self._entered_at - self._restore_seconds
        if not self._has_restored:
            self.restore([])
        if state := self._state:
            self._verify(state)
        self._callbacks.call_for_incident("on_resume")  # before the generators are put back, in case it draws
        if state:
            self._committer.saver.restore(state.local_state)
            fit_position()
            self._committer.resume(state.copy)
        self.pending = False
        self._state = None
        self._on_resumed()
        # No rank steps before all have resumed, so a recovery is always on record before the next step's fault.
        longest_setup = self._committer.barrier(setup_seconds)
        self._monitor.report_stage(pb.RESUME, longest_setup)

    def _verify(self, state: ResumeState) -> None:
        """The script's code since protect() may have changed what was restored, so it is checked and loaded again."""
        self._objects.load(state.local_state)
        self._objects.resume()
        for key in state.copy.metadata.layouts:
            try:
                self._read_saved(state, key)
            except ValueError as error:
                raise UsageError(f"cannot load {key!r}: {error}") from None
        verify_restored(self._protected, state.copy, complete=state.user_folder is not None)

    def _read_saved(self, state: ResumeState, key: str) -> None:
        if state.saved and key not in state.copy.items:
            world_size = int(os.environ["WORLD_SIZE"])
            if packed := load_saved_item(self._protected, state.saved, key, self._monitor.rank, world_size):
                state.copy.add(key, packed)
