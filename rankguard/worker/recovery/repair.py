"""Puts a commit index's state back into the new objects, as the function is entered again."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rankguard.errors import UsageError
from rankguard.proto import control_pb2 as pb
from rankguard.state.format.local_state import RESIZED, SAVED_RANKS, LocalState
from rankguard.state.format.reader import SavedState
from rankguard.state.memory.copies import StateCopy
from rankguard.worker.callbacks import Hooks
from rankguard.worker.frameworks.interface import Objects
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.phases import Trigger
from rankguard.worker.protected.items import Protected
from rankguard.worker.protected.restore import load_saved_item, restore_items, verify_restored
from rankguard.worker.step.commit import Committer


@dataclass(frozen=True)
class Source:
    """All state of this rank at the commit index that the job resumes from."""

    copy: StateCopy
    local_state: LocalState
    saved: SavedState | None = None  # the copy's items are then taken from there, as they are protected
    user_folder: Path | None = None  # if it was read from a checkpoint


class Repair:
    """At a first start there is no source, and this only reports the stages."""

    def __init__(
        self,
        source: Source | None,
        monitor: Monitor,
        hooks: Hooks,
        objects: Objects,
        protected: Protected,
        committer: Committer,
        release: Callable[[], None],
    ) -> None:
        self.pending = True
        self.saved_ranks = int(source.local_state.get(SAVED_RANKS, 0)) if source else 0  # 0 unless from a checkpoint
        self.resized = bool(source and RESIZED in source.local_state)
        self._source = source
        self._monitor = monitor
        self._hooks = hooks
        self._objects = objects
        self._protected = protected
        self._committer = committer
        self._release = release
        self._repaired = False
        self._entered = time.monotonic()
        self._our_seconds = 0.0
        if source:
            committer.cursor.load(source.local_state)

    def restore(self, keys: list[str]) -> None:
        """Fills the items that protect() has just been given."""
        if not self.pending:
            return
        began = time.monotonic()
        if source := self._source:
            # Code between the loops may have to reshape an item first, with add_param_group say. Then the
            # load fails here, and is tried again at the struck loop, where a failure counts.
            for key in keys:
                with contextlib.suppress(ValueError, KeyError, RuntimeError):
                    self._fetch(source, key)
                    restore_items(self._protected, source.copy, [key])
            self._protected.load(source.local_state)
            self._objects.load(source.local_state)
        if not self._repaired:
            self._repaired = True
            if source and source.user_folder:
                self._hooks.call_about("on_load", "load", source.copy.step, source.user_folder)
            self._hooks.call("on_repair")
            self._monitor.reached(pb.REPAIR)
        self._our_seconds += time.monotonic() - began

    def resume(self, adjust: Callable[[], None] = lambda: None) -> None:
        """The function has come to the loop that the fault struck. `adjust` runs once all state is loaded."""
        setup_seconds = time.monotonic() - self._entered - self._our_seconds
        if not self._repaired:
            self.restore([])
        if source := self._source:
            self._objects.load(source.local_state)
            self._objects.resume()
            for key in source.copy.metadata.layouts:
                try:
                    self._fetch(source, key)
                except ValueError as error:
                    raise UsageError(f"cannot load {key!r}: {error}") from None
            verify_restored(self._protected, source.copy, complete=bool(source.user_folder))
        self._hooks.call("on_resume")  # before the generators are put back, in case it draws from them
        if source:
            for part in self._committer.parts:
                part.load(source.local_state)
            adjust()
            self._monitor.phases.fire(Trigger.RESUME)
            self._committer.resume(source.copy)
            self._monitor.phases.fire(Trigger.DONE)
        self.pending, self._source = False, None
        self._release()
        # No rank steps before all have resumed, so a recovery is always on record before the next step's fault.
        self._monitor.reached(pb.RESUME, self._committer.muster(setup_seconds))

    def _fetch(self, source: Source, key: str) -> None:
        if source.saved and key not in source.copy.items:
            rank, world_size = self._monitor.rank, int(os.environ["WORLD_SIZE"])
            if packed := load_saved_item(self._protected, source.saved, key, rank, world_size):
                source.copy.add(key, packed)
