"""What all ranks do together between two commits: audit, snapshot, save and pause."""

import errno
import itertools
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import snapshot_id
from rankguard.state.format.rank_file import RankFile, RankFileHeader
from rankguard.state.format.tree import Packed, Raw
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.holdings import snapshot_to_keep
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.worker.audit.corruption import Trust
from rankguard.worker.audit.replicas import Digests
from rankguard.worker.callbacks import CallbackRunner
from rankguard.worker.comm.agent_link import AgentLink
from rankguard.worker.frameworks.interface import ProcessGroups
from rankguard.worker.local_state.rng import RngSet
from rankguard.worker.monitor.supervised import SupervisedMonitor
from rankguard.worker.phases import Trigger
from rankguard.worker.protected.items import Protected
from rankguard.worker.step.action_schedule import ActionSchedule
from rankguard.worker.step.commit import Committer

# Steps into a launch. An optimizer makes its state in its first update, which accumulation may put off.
_STEPS_TO_TELL_SIZE = (1, 8, 64)
_DISK_ERRORS = (
    errno.EROFS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EACCES,
    errno.EPERM,
    errno.EIO,
    errno.ENOTDIR,
    errno.ESTALE,
    errno.EFBIG,
)


@dataclass(frozen=True)
class ActionContext:
    """The parts of a supervised process that between-step actions use."""

    monitor: SupervisedMonitor
    link: AgentLink
    arena: Arena
    group: ProcessGroups
    callbacks: CallbackRunner
    generators: RngSet
    local_buffers: LocalBuffers


class ActionRunner:
    """The between-step actions of one generation."""

    def __init__(
        self,
        context: ActionContext,
        order: pb.Order,
        saves_by_rank: Sequence[Sequence[int]],
        committer: Committer,
        protected: Protected,
    ) -> None:
        """`saves_by_rank` has what `last_saves` gives on each rank."""
        self._context = context
        self._monitor = context.monitor
        self._phases = context.monitor.phases
        self._committer = committer
        self._cursor = committer.cursor
        self._commits = committer.commits
        self._auditor = committer.auditor
        self._protected = protected
        self._world_size = order.form.peers.world_size
        self._auditor.note_form(order.form)
        self._schedule = ActionSchedule(self._monitor.schedule, saves_by_rank, self._auditor.redo_until)
        self._snapshot_ids = itertools.count(snapshot_id(order.generation, 1))
        self._saved_commit = -1  # the last that this attempt has saved as a checkpoint
        self._is_launch = not order.form.HasField("incident")
        self._steps_seen: set[int] = set()

    def run(self, requested: int, loop_ended: bool) -> bool:
        """Returns whether any action was due."""
        awaits_redo = self._awaits_redo
        actions = self._schedule.due(self._cursor.step, requested, awaits_redo)
        has_told_size = self._tell_size()
        if not (actions or (loop_ended and self._auditor.enabled and not awaits_redo)):
            return has_told_size
        self._monitor.check()
        self._context.group.synchronize_all()
        if loop_ended or actions & (pb.AUDIT | pb.SNAPSHOT | pb.SAVE):
            self._phases.fire(Trigger.SAVE)
            if actions & (pb.SNAPSHOT | pb.SAVE):
                self._save(to_disk=bool(actions & pb.SAVE))
            else:
                self._audit_only(loop_ended)
            self._phases.fire(Trigger.DONE)
        if actions & pb.PAUSE:
            self._run_callback("on_pause", "pause")
        while actions & (pb.PAUSE | pb.PAUSE_BEFORE_END):
            actions = self._pause()
        return True

    def save_final_checkpoint(self) -> None:
        """It holds the last step, though the script may have changed its objects since."""
        if self._schedule.needs_final_checkpoint(self._cursor) and (items := self._committer.last_items()) is not None:
            self._phases.fire(Trigger.SAVE)
            began = time.monotonic()
            # Where memory was short there is no copy from the loop's end, and the ranks' objects may differ by now.
            self._audit(items, began, trust=Trust.TRANSIENT)
            self._snapshot(items, began, to_disk=True, share_writing=self._cursor.ended)
            self._phases.fire(Trigger.DONE)

    @property
    def _awaits_redo(self) -> bool:
        """The replicas differ, and the broken step has yet to set again on all ranks what it had set on some."""
        return bool(self._auditor.disputed) and self._commits.has_just_resumed

    def _tell_size(self) -> bool:
        """So that the job learns early how long a save would take, with or without snapshots. Nothing is copied."""
        seen = self._steps_seen
        if not self._is_launch or len(seen) > _STEPS_TO_TELL_SIZE[-1] or self._cursor.step in seen:
            return False
        is_due = len(seen) in _STEPS_TO_TELL_SIZE
        seen.add(self._cursor.step)
        if is_due:
            self._monitor.check()
            self._phases.fire(Trigger.SAVE)
            pieces = self._rank_file(self._protected.shared(), share_writing=True)
            self._context.link.send(state_bytes=sum(map(len, pieces)))
            self._phases.fire(Trigger.DONE)
        return is_due

    def _pause(self) -> int:
        """Returns the actions of the order that ends the wait, which may ask for a save and another pause."""
        self._phases.fire(Trigger.PAUSE)
        index = self._commits.index
        paused = pb.Paused(step=self._cursor.step, saved=self._saved_commit == index, commit_index=index)
        self._context.link.send(paused=paused)
        actions = self._monitor.await_order("proceed").proceed.bits
        self._phases.fire(Trigger.SAVE)
        if actions & pb.SAVE:
            self._monitor.page.take_actions()  # the same request may have been left for the next vote
        if actions & (pb.SNAPSHOT | pb.SAVE):
            self._save(to_disk=bool(actions & pb.SAVE))
        self._phases.fire(Trigger.DONE)
        return actions

    def _audit_only(self, loop_ended: bool) -> None:
        began = time.monotonic()
        if loop_ended and (copy := self._commits.at_loop_end):
            self._audit(copy.items, began, copy.digests)
        else:
            self._audit(self._protected.shared(), began)

    def _audit(
        self, items: Mapping[str, Packed], began: float, known: Digests | None = None, trust: Trust = Trust.FULL
    ) -> None:
        if not self._auditor.enabled:
            return
        self._schedule.note_audit(self._cursor.step)
        if self._world_size > 1:
            digests = known or self._protected.digests(items, replicated_only=True)
            self._auditor.run(items, digests, self._cursor.step, Trust.TRANSIENT if self._awaits_redo else trust)
        self._auditor.note_cost(time.monotonic() - began)

    def _save(self, to_disk: bool) -> None:
        began = time.monotonic()
        items = self._protected.shared()
        self._protected.note_parts(items)
        self._audit(items, began)
        if self._world_size > 1:
            self._auditor.check_undeclared(items, self._cursor.step)
        self._committer.check_local_state()
        self._snapshot(items, began, to_disk)

    def _snapshot(self, items: dict[str, Packed], began: float, to_disk: bool, share_writing: bool = True) -> None:
        """Writes this rank's file into the agent's memory. With `to_disk`, the agent makes a checkpoint of it."""
        index = self._commits.index
        step = self._cursor.step
        pieces = self._rank_file(items, share_writing)
        request = pb.SnapshotRequest(
            id=next(self._snapshot_ids), commit_index=index, step=step, to_disk=to_disk, size=sum(map(len, pieces))
        )
        asked_at = time.monotonic()
        grant = self._await_room(request)
        waited = time.monotonic() - asked_at
        to_disk = bool(grant.user_folder)
        done = pb.SnapshotDone(id=request.id)
        if grant.HasField("region"):
            try:
                self._context.arena.write(grant.region, pieces, grant.held)
            except OSError as error:
                done.error = f"host memory: {error.strerror}"
        if to_disk:
            done.disk_error = self._run_callback("on_save", "save", Path(os.fsdecode(grant.user_folder)))
            self._saved_commit = index
        self._schedule.note_snapshot(step, index, to_disk)
        self._monitor.page.forget_action(pb.SNAPSHOT)  # training would wait for this one to reach the buddy
        done.seconds = time.monotonic() - began - waited
        self._context.link.send(snapshot_done=done)

    def _await_room(self, request: pb.SnapshotRequest) -> pb.SnapshotGrant:
        """A host drops a snapshot for this one, and all hosts must keep the same other."""
        self._context.link.send(snapshot_request=request)
        grant = self._monitor.await_order("grant").grant
        if not grant.holdings:
            return grant
        holdings = self._committer.exchange(list(grant.holdings))
        request.keep = snapshot_to_keep(holdings, by_steps=bool(self._monitor.schedule.snapshot_steps))
        return self._await_room(request)

    def _rank_file(self, items: dict[str, Packed], share_writing: bool) -> list[Raw]:
        """With `share_writing`, each replica writes a share of the bytes. Otherwise the lowest rank writes them."""
        cursor = self._cursor
        metadata = self._protected.metadata(items)
        header = RankFileHeader(self._commits.index, cursor.step, cursor.loop, self._world_size, metadata)
        local_state = self._committer.saver.state | self._context.local_buffers.setup_rng_states(cursor.loop)
        if self._auditor.differing.intersection(metadata.compared):
            share_writing = False  # shares of objects that differ would make a state that no rank has had
        writer_of = None if share_writing else lambda replicas: min(replicas, default=0)
        return RankFile.of_rank(self._monitor.rank, header, items, local_state, writer_of).pieces()

    def _run_callback(self, name: str, kind: str, path: Path | None = None) -> str:
        """Returns a disk's error in writing to `path`, which costs the checkpoint and is no fault of the rank."""
        context = self._context
        if not context.callbacks.is_overridden(name):
            return ""
        disk_error = ""
        # These come at moments that differ from run to run, so they must not move the generators.
        states = context.generators.states()
        try:
            with self._phases.running_once():
                context.callbacks.call_for_action(name, kind, self._cursor.step, path)
        except OSError as error:
            if not path or error.errno not in _DISK_ERRORS:
                raise
            disk_error = f"{name} failed on rank {self._monitor.rank}: {error}".encode(errors="replace").decode()
        context.generators.load(states)
        return disk_error
