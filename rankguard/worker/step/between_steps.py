"""What all ranks do together between two commits: audit, snapshot, save and pause."""

import errno
import itertools
import os
import time
from dataclasses import dataclass
from pathlib import Path

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import snapshot_id
from rankguard.state.format.rank_file import RankFile, RankFileHeader
from rankguard.state.format.tree import Packed
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.worker.audit.corruption import Trust
from rankguard.worker.audit.replicas import Digests, compare
from rankguard.worker.callbacks import Hooks
from rankguard.worker.comm.agent_link import AgentLink
from rankguard.worker.frameworks.interface import ProcessGroups
from rankguard.worker.local_state.rng import RngSet
from rankguard.worker.monitor.base import Interrupted
from rankguard.worker.monitor.thread import MonitorThread
from rankguard.worker.phases import Trigger
from rankguard.worker.protected.items import Protected
from rankguard.worker.step import script_checks
from rankguard.worker.step.commit import Committer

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

    schedule: pb.Schedule
    monitor: MonitorThread
    link: AgentLink
    arena: Arena
    group: ProcessGroups
    hooks: Hooks
    generators: RngSet
    local_buffers: LocalBuffers


class ActionRunner:
    """One an entry. Every rank reckons the same between-step actions: from the step, the Form, and rank 0's votes."""

    def __init__(
        self, context: ActionContext, form: pb.FormGroup, generation: int, committer: Committer, protected: Protected
    ) -> None:
        self._context = context
        self._phases = context.monitor.phases
        self._committer = committer
        self._protected = protected
        self._world_size = len(form.peers)
        # What one host lacks is made up for by all.
        rows = committer.exchange([form.snapshot_step, form.checkpoint_step, form.checkpoint_commit])
        self._snapshot_step, self._checkpoint_step, self._checkpoint_commit = map(min, zip(*rows, strict=True))
        self._audit_step = max(self._snapshot_step, 0)
        self._audits = committer.audits
        self._postponed = 0
        self._audits.note_form(form)
        self._redo_pending = self._audits.redo_until >= 0
        self._ids = itertools.count(snapshot_id(generation, 1))
        self._saved_commit = -1  # by this entry

    def at_top(self, orders: int, loop_ended: bool) -> None:
        schedule, step = self._context.schedule, self._committer.cursor.step
        keeps_state = schedule.snapshots or schedule.final_checkpoint  # the first snapshot shows what is normal
        if _is_due(schedule.checkpoint_steps, max(self._checkpoint_step, 0), step):
            orders |= pb.SAVE
        if _is_due(schedule.snapshot_steps, self._snapshot_step, step) or (keeps_state and self._snapshot_step < 0):
            orders |= pb.SNAPSHOT
        if _is_due(schedule.audit_steps, self._audit_step, step):
            orders |= pb.SNAPSHOT  # what has passed is where a later failure goes back to
        if self._redo_pending and step >= self._audits.redo_until:
            # This shows whether the difference comes back. If not, a later fault need not go back as far.
            orders |= pb.SNAPSHOT if schedule.snapshots else pb.AUDIT
            self._redo_pending = False
        orders, self._postponed = orders | self._postponed, 0
        if self._awaits_redo:
            self._postponed = pb.AUDIT
            if not orders & (pb.PAUSE | pb.HOLD):
                self._postponed |= orders
                return
        if not (orders or (loop_ended and self._audits.enabled)):
            return
        self._context.monitor.check()
        self._context.group.synchronize()
        if loop_ended or orders & (pb.AUDIT | pb.SNAPSHOT | pb.SAVE):
            self._phases.fire(Trigger.SAVE)
            if orders & (pb.SNAPSHOT | pb.SAVE):
                self._save(orders)
            elif loop_ended and (frozen := self._committer.frozen):
                self._audit(frozen.items, time.monotonic(), frozen.digests)
            else:
                began = time.monotonic()
                self._audit(self._protected.shared(fetch=False), began)
            self._phases.fire(Trigger.DONE)
        if orders & pb.PAUSE:
            self._call_back("on_pause", "pause")
        while orders & (pb.PAUSE | pb.HOLD):
            self._phases.fire(Trigger.PAUSE)
            commit_index = self._committer.commit_index
            self._context.link.send(
                paused=pb.Paused(step=step, saved=self._saved_commit == commit_index, commit_index=commit_index)
            )
            orders = self._await("proceed").proceed.bits
            self._phases.fire(Trigger.SAVE)
            if orders & pb.SAVE:
                self._context.monitor.page.take_actions()  # the same request may have been left for the next vote
            self._save(orders)
            self._phases.fire(Trigger.DONE)

    def at_return(self) -> None:
        """The last checkpoint holds the last step. The script may have changed live objects since."""
        cursor = self._committer.cursor
        is_news = cursor.step > max(self._checkpoint_step, 0) or cursor.changed_at > self._checkpoint_commit
        if self._context.schedule.final_checkpoint and is_news and (copies := self._committer.copies()):
            # After a `break` there is no copy from the loop's end, and the ranks' objects may have parted since.
            self._phases.fire(Trigger.SAVE)
            began = time.monotonic()
            self._audit(copies[0].items, began, trust=Trust.PASSING)
            self._snapshot(copies[0].items, began, to_disk=True, share_out=cursor.ended)
            self._phases.fire(Trigger.DONE)

    @property
    def _awaits_redo(self) -> bool:
        """The replicas differ, and the broken step has yet to set again on all ranks what it had set on some."""
        return bool(self._audits.disputed) and self._committer.commit_index == self._committer.resumed_commit

    def _save(self, orders: int) -> None:
        if orders & (pb.SNAPSHOT | pb.SAVE):
            began, items = time.monotonic(), self._protected.shared(fetch=False)
            self._protected.note_parts(items)
            self._audit(items, began)
            self._check_undeclared(items)
            self._snapshot(items, began, to_disk=bool(orders & pb.SAVE))

    def _snapshot(self, items: dict[str, Packed], began: float, to_disk: bool, share_out: bool = True) -> None:
        context, committer, cursor = self._context, self._committer, self._committer.cursor
        header = RankFileHeader(
            committer.commit_index, cursor.step, cursor.loop, self._world_size, self._protected.metadata(items)
        )
        local_state = committer.local_state | context.local_buffers.setup_rng_states(cursor.loop)
        # Shares of objects that differ would make a state that no rank has had.
        share_out &= not self._audits.differing.intersection(header.metadata.compared)
        writer_of = None if share_out else lambda replicas: min(replicas, default=0)
        pieces = RankFile.of_rank(context.monitor.rank, header, items, local_state, writer_of).pieces()
        snapshot_request = pb.SnapshotRequest(
            id=next(self._ids),
            commit_index=committer.commit_index,
            step=cursor.step,
            to_disk=to_disk,
            size=sum(map(len, pieces)),
        )
        context.link.send(snapshot_request=snapshot_request)
        grant = self._await("grant").grant
        snapshot_done = pb.SnapshotDone(id=snapshot_request.id)
        if grant.HasField("replicated") and len({row[0] for row in committer.exchange([grant.replicated])}) == 1:
            snapshot_done.replicated_by_all = grant.replicated
        if grant.HasField("region"):
            try:
                context.arena.write(grant.region, pieces, grant.held)
            except OSError as error:
                snapshot_done.error = f"host memory: {error.strerror}"
        if to_disk:
            snapshot_done.disk_error = self._call_back("on_save", "save", Path(os.fsdecode(grant.user_folder)))
            self._checkpoint_step, self._checkpoint_commit, self._saved_commit = (
                cursor.step,
                committer.commit_index,
                committer.commit_index,
            )
        self._snapshot_step, snapshot_done.seconds = cursor.step, time.monotonic() - began
        context.link.send(snapshot_done=snapshot_done)

    def _audit(
        self, items: dict[str, Packed], began: float, known: Digests | None = None, trust: Trust = Trust.FULL
    ) -> None:
        if self._audits.enabled:
            self._audit_step = self._committer.cursor.step
            if self._world_size > 1:
                digests = known or {key: packed.digests(replicated_only=True) for key, packed in items.items()}
                self._audits.run(items, digests, self._audit_step, Trust.PASSING if self._awaits_redo else trust)
            self._audits.note_cost(time.monotonic() - began)

    def _check_undeclared(self, items: dict[str, Packed]) -> None:
        """The replicas share out the writing, which would mix models that have come to differ."""
        if self._world_size > 1 and (self._audits.differing or not self._audits.enabled):
            keys = self._protected.undeclared_among(items)
            if self._audits.enabled:
                keys = [key for key in keys if key in self._audits.differing]
            digests = {key: items[key].digests() if key in keys else {} for key in items}
            script_checks.check_replicas(
                self._context.monitor, compare(digests, self._committer.exchange), digests, self._committer.cursor.step
            )

    def _call_back(self, name: str, kind: str, path: Path | None = None) -> str:
        """Returns a disk's error in writing to `path`, which costs the checkpoint and is no fault of the rank."""
        context, disk_error = self._context, ""
        if context.hooks.overridden(name):
            # These come at moments that differ from run to run, so they must not move the generators.
            states = context.generators.states()
            try:
                with self._phases.running_once():
                    context.hooks.call_about(name, kind, self._committer.cursor.step, path)
            except OSError as error:
                if not path or error.errno not in _DISK_ERRORS:
                    raise
                disk_error = f"{name} failed on rank {context.monitor.rank}: {error}".encode(errors="replace").decode()
            context.generators.load(states)
        return disk_error

    def _await(self, body: str) -> pb.Order:
        if (order := self._context.monitor.next_order()).WhichOneof("body") != body:
            raise Interrupted
        return order


def _is_due(period: int, last: int, step: int) -> bool:
    """A period's end that a fault cut short is made up for."""
    return bool(period) and step // period > last // period
