"""A host's saved state, after launcher/saving/. The shelf of snapshots is the production one."""

from collections import defaultdict
from pathlib import Path

from simulation.process import Process
from simulation.state import NOT_FINITE, holdings, step_at

from rankguard.launcher.controller.placement import ranks_on
from rankguard.launcher.snapshots.store import Snapshot, SnapshotStore
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import generation_of, snapshot_id

_MIRROR_SECONDS = 0.05


class Disk:
    """The folder of checkpoints that all hosts share."""

    def __init__(self):
        self.drafts = defaultdict(dict)
        self.published = {}  # rank files, by commit index


class Vault:
    def __init__(self, job, agent):
        self.store, self.mirrors, self.secured = SnapshotStore(), {}, -1
        self._job, self._agent, self._placement, self._disk = job, agent, agent.placement, job.disk
        self._generation, self._bad_state, self._mirror_due = 0, False, False
        self._filling, self._to_check, self._to_write = {}, [], []
        self._written, self._done_commit, self._wanted_commit = pb.WrittenCheckpoint(), 0, 0
        self._tasks = []

    def close(self):
        self.store, self.mirrors = SnapshotStore(), {}
        for task in self._tasks:
            task.alive = False

    def open(self, fresh):
        if fresh:
            self._load(snapshot_id(0, 0))
        elif buddy := self._buddy():
            for rank, memory in self._agent.memory.items():
                memory.local_buffers = dict(buddy.vault.mirrors.get(rank, {}))
            self.mirror_soon()

    def rank_file(self, saved, rank):
        return self.store.regions_of(saved.snapshot.id).get(rank)

    # For workers

    def has_room_for(self, snapshot):
        behind = self._placement.several and (self._to_check or self._bad_state)
        return generation_of(snapshot) == self._generation and not behind

    def take(self, number, rank, copy, to_disk, common):
        if generation_of(number) != self._generation:
            return
        snapshot = self._filling.setdefault(number, self._blank(number, copy.commit_index, to_disk=to_disk))
        snapshot.regions[rank] = copy
        self._wanted_commit = copy.commit_index if to_disk else self._wanted_commit
        if len(snapshot.regions) == len(self._agent.memory):
            if common > 0:
                self.store.note_common(common)
            self._queue(self._to_check, self._filling.pop(number), self._check)

    def mirror_soon(self):
        if self._placement.several and not self._mirror_due:
            self._mirror_due = True
            self._job.clock.after(_MIRROR_SECONDS, self.mirror)

    def mirror(self):
        self._mirror_due = False
        if vault := self._vault_of_buddy():
            vault.mirrors |= {rank: dict(memory.local_buffers) for rank, memory in self._agent.memory.items()}

    # Orders

    def complete_form(self, order):
        form = order.form
        self._generation, self._bad_state, self._filling = order.generation, False, {}
        if form.HasField("saved") or not form.commit_index:
            self.store.keep_only(form.saved.snapshot.id if form.commit_index else None)
            self.mirrors.clear()
        if form.saved.snapshot.path:
            self._note_read(form.commit_index)
        form.snapshot_step = max((s.step for s in (*self._to_check, self.store.newest) if s), default=-1)
        coming = [snapshot.commit_index for snapshot in (*self._to_check, *self._to_write) if snapshot.to_disk]
        self._wanted_commit = max([self._done_commit, *coming])
        form.checkpoint_step = self._wanted_commit - 1

    def answer(self, work, line):
        def reply():
            line.up.send((yield from work))

        self._start(reply())

    def list_saved(self, order):
        list_saved, new_id = order.list_saved, snapshot_id(order.generation, 0)
        while self._to_check or not (list_saved.closing or self._agent.prepared):
            yield 0.05
        if list_saved.closing:
            self._generation, self._filling = -1, {}
        if list_saved.HasField("final_snapshot"):
            self._final_snapshot(list_saved.final_snapshot, new_id)
        while self._to_check or (self._to_write and (list_saved.closing or list_saved.from_disk)):
            yield 0.05
        loaded = self._load(new_id, list_saved.no_newer) if list_saved.from_disk else None
        held, written, wanted = self.store.held(), self._written, self._wanted_commit
        saved_list = pb.SavedList(
            serial=list_saved.serial, loaded=loaded, snapshots=held, written=written, wanted_commit=wanted
        )
        return pb.AgentMessage(saved_list=saved_list)

    def persist(self, persist):
        if persist.HasField("saved"):
            saved, held = persist.saved, self.store.regions_of(persist.saved.snapshot.id)
            ours = [
                rank_file
                for rank_file, place in enumerate(saved.rank_files)
                if place.snapshot_server == self._placement.slot.snapshot_server
            ]
            shares = [(saved.snapshot, {rank_file: held[rank_file] for rank_file in ours})]
        else:
            shares = [(held, self.store.regions_of(held.id)) for held in self.store.held()]
        for held, rank_files in sorted(shares, key=lambda share: -share[0].id):
            if rank_files and (persist.HasField("saved") or held.commit_index > max(self._disk.published, default=0)):
                self._queue(self._to_write, self._blank(held.id, held.commit_index, regions=rank_files), self._write)
            while self._to_write:
                yield 0.05
        return pb.AgentMessage(persisted=pb.Persisted(written=self._written))

    def left_by(self, rank):
        memory = self._agent.memory.get(rank)
        copies, local_buffers = (memory.handover, memory.local_buffers) if memory else ([], self.mirrors.get(rank, {}))
        ready = holdings(self._job.setup, rank, copies, local_buffers)
        ready.report_from_memory = True
        return ready

    # In the background

    def _start(self, work):
        self._tasks.append(Process(self._job, work))

    def _queue(self, queue, snapshot, handle):
        def work_off():
            while queue:
                yield from handle(queue[0])
                del queue[0]
            for worker in self._agent.workers.values():
                worker.wake()

        queue.append(snapshot)
        if len(queue) == 1:
            self._start(work_off())

    def _check(self, snapshot):
        yield 0.05 * self._job.random.random()
        if any(copy.flaw == NOT_FINITE for copy in snapshot.regions.values()):
            self._bad_state = generation_of(snapshot.id) == self._generation
            fault = pb.Fault(
                kind="result", step=snapshot.step, message="w is not finite", bad_state=True, culprit_unknown=True
            )
            rank = min(self._agent.memory)
            self._job.referee.note_found_bad(generation_of(snapshot.id))
            self._agent.report(pb.Report(rank=rank, generation=generation_of(snapshot.id), bad_state=fault))
            return
        self._job.referee.note_saved(self._agent, snapshot)
        self.store.add(snapshot)
        if not self._placement.several:
            self.store.note_common(snapshot.id)
        if snapshot.to_disk:
            self._queue(self._to_write, snapshot, self._write)
        if self._generation >= 0 and self._placement.several:
            yield 0.1 * self._job.random.random()
            if vault := self._vault_of_buddy():
                for rank, copy in snapshot.regions.items():
                    vault.store.add_replica(snapshot.held(), rank, copy)
                self.secured = snapshot.id
        self._agent.send(save_result=pb.SaveResult(commit_index=snapshot.commit_index, step=snapshot.step))

    def _write(self, snapshot):
        yield 0.2 * self._job.random.random()
        self._job.referee.note_saved(self._agent, snapshot)
        draft = self._disk.drafts[self._placement.membership.job, snapshot.id]
        draft |= snapshot.regions
        self._done_commit = snapshot.commit_index
        if len(draft) == snapshot.rank_files:
            self._disk.published[snapshot.commit_index] = draft
            self._note_read(snapshot.commit_index)
            self._agent.send(
                save_result=pb.SaveResult(
                    commit_index=snapshot.commit_index, step=snapshot.step, on_disk=True, path="ckpt"
                )
            )

    def _final_snapshot(self, final_snapshot, new_id):
        """Each rank's rank file takes its bytes from the writer of its part."""
        job, replicated_host = self._job, self._placement.replicated_host
        snapshot = self._blank(new_id, final_snapshot.commit_index)
        for rank in (*self._agent.memory, *(ranks_on(replicated_host) if replicated_host.vacant else ())):
            writer = final_snapshot.writers[job.setup.part_of(rank)]
            host = job.agents[self._placement.slot_with(writer).agent]
            snapshot.regions[rank] = next(
                (copy for copy in host.copies_of(writer) if copy.commit_index == final_snapshot.commit_index), None
            )
        if all(snapshot.regions.values()):
            self._queue(self._to_check, snapshot, self._check)

    def _load(self, new_id, no_newer=""):
        commit_indices = [
            commit_index
            for commit_index in self._disk.published
            if not no_newer or _path(commit_index).name <= no_newer
        ]
        if not (commit_index := max(commit_indices, default=0)):
            return ""
        rank_files = {rank: self._disk.published[commit_index][rank] for rank in self._agent.memory}
        self.store.add(self._blank(new_id, commit_index, regions=rank_files, read_from=_path(commit_index)))
        self._note_read(commit_index)
        return _path(commit_index).name

    def _note_read(self, commit_index):
        self._written, self._done_commit = (
            pb.WrittenCheckpoint(commit_index=commit_index, step=step_at(commit_index), path=str(_path(commit_index))),
            commit_index,
        )

    def _blank(self, number, commit_index, **fields):
        return Snapshot(number, commit_index, step_at(commit_index), self._job.setup.world_size, **fields)

    def _buddy(self):
        """If it can be reached."""
        slot, now = self._placement.buddy, self._job.clock.now
        buddy = slot and self._job.agents[slot.agent]
        return buddy if buddy and all(a.alive and a.apart_until <= now for a in (buddy, self._agent)) else None

    def _vault_of_buddy(self):
        """If it takes this host for its replicated host."""
        replicated_host = (buddy := self._buddy()) and buddy.placement.replicated_host
        return (
            buddy.vault
            if replicated_host and replicated_host.agent == self._agent.name and not replicated_host.vacant
            else None
        )


def _path(commit_index):
    return Path(f"ckpt/step_{step_at(commit_index):08d}")
