"""Loads the state that the job resumes from into the script's objects: new ones, or those that have trained."""

import contextlib
import os
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NoReturn, Protocol

from rankguard.errors import CannotStay, UsageError
from rankguard.proto import control_pb2 as pb
from rankguard.state.format.local_state import FOUND, RESIZED, SAVED_RANKS, LocalState
from rankguard.worker.callbacks import CallbackRunner
from rankguard.worker.frameworks.interface import Objects
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.local_state.rng import RngSet
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected
from rankguard.worker.protected.restore import (
    intact_items,
    load_saved_item,
    require_protected,
    verify_restored,
    weights_for,
)
from rankguard.worker.recovery.found_state import FoundState
from rankguard.worker.recovery.history import has_history
from rankguard.worker.recovery.state_transfer import ResumeState
from rankguard.worker.step.commit import Committer


class ResumeEvents(Protocol):
    def before_resuming(self) -> bool:
        """Connects what is not connected yet. Returns whether all ranks have set up together."""

    def on_resumed(self) -> None:
        """The script's objects hold the state, so its copy is no longer needed."""

    def start_over(self, asks: bool) -> NoReturn:
        """All ranks wait for a stop that blames none of them, and at least one asks for it."""


class Repair:
    """At a first start there is no state, and this only reports the stages."""

    def __init__(
        self,
        monitor: Monitor,
        callbacks: CallbackRunner,
        objects: Objects,
        protected: Protected,
        committer: Committer,
        found: FoundState,
        events: ResumeEvents | None,
    ) -> None:
        self.pending = True
        self.saved_ranks = 0  # unless the state is from a checkpoint
        self.resized = False
        # The trainer's set-up goes by the restored state, and so may the script that saved a state with no history.
        self.restores_in_protect = False
        self.on_protect: Callable[[], None] = lambda: None
        self._state: ResumeState | None = None
        self._is_in_place = False
        self._load_is_put_off = False  # in place, until the group has brought what this rank lacks
        self._refusal = ""  # why such a load has failed
        self._monitor = monitor
        self._callbacks = callbacks
        self._objects = objects
        self._protected = protected
        self._committer = committer
        self._events = events
        self._found = found
        self._entered_at = time.monotonic()
        self._restore_seconds = 0.0

    @property
    def local_state(self) -> LocalState:
        """That which the job is to resume from. Empty at a first start, and once it has resumed."""
        return self._state.local_state if self._state else {}

    def expect(self, state: ResumeState | None) -> None:
        """The job is to resume from this state."""
        self.pending = True
        self._state = state
        self._is_in_place = False
        self._load_is_put_off = False
        self._entered_at = time.monotonic()
        self._restore_seconds = 0.0
        self.saved_ranks = int(state.local_state.get(SAVED_RANKS, 0)) if state else 0
        self.resized = state is not None and RESIZED in state.local_state
        if state:
            self.restores_in_protect |= not has_history(state.local_state)
            self._committer.cursor.load(state.local_state)

    def restore(self, keys: list[str]) -> None:
        """protect() has just been given these items. They are filled only for a script that counts on that."""
        self.on_protect()
        if self.restores_in_protect and (state := self._state):
            # The trainer's set-up does not look at its large tensors, so those can wait for the group.
            waiting = state.keys_awaiting_group if has_history(state.local_state) else ()
            self.load_early([key for key in keys if key not in waiting])
            self._protected.load(state.local_state)
            self._objects.load(state.local_state)

    def load_early(self, keys: list[str]) -> None:
        """Code between the loops may have to reshape an item first, so only the resumed loop's load must succeed."""
        began = time.monotonic()
        for key in keys:
            if self._state and key in self._protected.items:
                with contextlib.suppress(ValueError, KeyError, RuntimeError):
                    self._load_item(self._state, key, is_last=False)
        self._restore_seconds += time.monotonic() - began

    def resume(self, fit_position: Callable[[], None] = lambda: None) -> None:
        """The function has come to the loop that it goes on with. `fit_position` runs once all state is loaded."""
        setup_seconds = time.monotonic() - self._entered_at - self._restore_seconds
        with_peers = not self._events or self._events.before_resuming()
        state = self._state
        if self._is_in_place:
            setup_seconds = 0.0
        try:
            self._finish_repair(state, with_peers, fit_position)
        except BaseException:
            if state and not self._is_in_place:  # the copy is in the script's tensors, and its `finally` blocks follow
                state.copy.detach()
            raise
        self.pending = False
        self._state = None
        if self._events:
            self._events.on_resumed()
        # No rank steps before all have resumed, so a recovery is always on record before the next step's fault.
        longest_setup = self._committer.barrier(setup_seconds)
        self._monitor.report_stage(pb.RESUME, longest_setup)

    def restore_in_place(self, state: ResumeState, intact: Collection[str]) -> None:
        """For objects that have trained, of which these items hold the state already. It needs no peer.

        Raises CannotStay if they cannot go back to it.
        """
        if self._refusal:
            raise CannotStay(self._refusal)
        self.expect(state)
        shared = [key for key, item in self._protected.items.items() if not item.is_rank_local]
        if sorted(state.copy.metadata.layouts) != sorted(shared):
            raise CannotStay("the job has shared other items since the step that it goes back to")
        self._objects.abandon_step()
        if state.keys_awaiting_group:
            self._load_is_put_off = True
        else:
            self._load_in_place(state, intact)
        self._is_in_place = True

    def _load_in_place(self, state: ResumeState, intact: Collection[str]) -> None:
        keys = list(state.copy.metadata.layouts)
        try:
            self._load_items(state, keys, intact)
        except (UsageError, KeyError, RuntimeError) as error:
            raise CannotStay(f"the broken step has changed the form of an item: {str(error).splitlines()[0]}") from None
        self._objects.resume(in_place=True)
        for owner in self._committer.saver.owners:
            if not isinstance(owner, ResumableLoader):
                owner.load(state.local_state)
        verify_restored(self._protected, state.copy, intact, complete=False)
        self._found.rewind(state.local_state, items_have_changed=len(intact) < len(keys))

    def _move_between_devices(self, state: ResumeState) -> None:
        """The others count on a rank to stay by now, so one whose load fails needs a new generation to leave."""
        if not (state.device_transfers and self._events):
            return
        state.device_transfers.run(self._protected)
        if self._load_is_put_off:
            try:
                with self._monitor.phases.running_once():
                    self._load_in_place(state, intact=())
            except CannotStay as reason:
                self._refusal = str(reason)
        if any(refuses for (refuses,) in self._committer.exchange([bool(self._refusal)])):
            self._events.start_over(asks=bool(self._refusal))

    def _finish_repair(self, state: ResumeState | None, with_peers: bool, fit_position: Callable[[], None]) -> None:
        if state and self._is_in_place:
            self._move_between_devices(state)
            self._objects.finish_resuming(with_peers)
        elif state:
            self._restore_all(state, with_peers)
            if state.user_folder:
                self._call_on_load(state)
        if state and state.transfers:
            state.transfers.finish_donating()
        self._callbacks.call_for_incident("on_repair")
        self._monitor.report_stage(pb.REPAIR)
        self._callbacks.call_for_incident("on_resume")
        if state:
            self._restore_generators(state.local_state)  # a callback may have drawn from them
            fit_position()
            self._objects.after_seeking(state.local_state)
            self._committer.resume(state.copy)

    def _restore_all(self, state: ResumeState, with_peers: bool) -> None:
        saved_keys = state.copy.metadata.layouts
        gone = self._found.claim_items([key for key in saved_keys if key.startswith(FOUND)])
        keys = [key for key in saved_keys if key not in gone]
        require_protected(self._protected, keys)
        self._move_between_devices(state)
        intact = intact_items(self._protected, state.copy) if self.restores_in_protect else set()
        self._load_items(state, keys, intact)
        self._objects.resume(in_place=False)  # it drops the gradients, which the saver brings back
        self._objects.finish_resuming(with_peers)
        self._committer.saver.restore(state.local_state)
        verify_restored(self._protected, state.copy, intact, complete=state.user_folder is not None)
        self._found.restore(state.local_state)

    def _load_items(self, state: ResumeState, keys: list[str], intact: Collection[str]) -> None:
        for key in keys:
            if key not in intact:
                try:
                    self._load_item(state, key, is_last=True)
                except ValueError as error:
                    raise UsageError(f"cannot load {key!r}: {error}") from None
        if state.transfers:
            state.transfers.finish_receiving()
        self._objects.load(state.local_state)

    def _load_item(self, state: ResumeState, key: str, is_last: bool) -> None:
        """After its last load the script does not run before the job resumes, so the item and the copy may be one."""
        if packed := state.copy.items.get(key):
            if state.transfers and state.transfers.lacks(key):
                weights = weights_for(self._protected, key, packed)
                state.transfers.fetch(key, weights, self._objects.allocate, in_place=is_last)
            self._protected.overwrite(key, replace(packed, is_last_load=is_last))
        elif state.saved:
            world_size = int(os.environ["WORLD_SIZE"])
            if packed := load_saved_item(self._protected, state.saved, key, self._monitor.rank, world_size):
                state.copy.add(key, packed)

    def _call_on_load(self, state: ResumeState) -> None:
        self._callbacks.call_for_action("on_load", "load", state.copy.step, state.user_folder)
        if self._committer.cursor.ended and self._callbacks.is_overridden("on_load"):
            # After a loop's end it is this copy that a later fault goes back to, and not the live objects.
            for key, packed in self._protected.shared().items():
                state.copy.add(key, packed)

    def _restore_generators(self, local_state: LocalState) -> None:
        for owner in self._committer.saver.owners:
            if isinstance(owner, RngSet) or (isinstance(owner, ResumableLoader) and not self._is_in_place):
                owner.load(local_state)
        items = self._protected.items.values()
        RngSet({item.entry_name: item.generator for item in items if item.generator}).load(local_state)
