"""A host's saved state, modelled on launcher/snapshots/. Its SnapshotStore is the product's own."""

from collections import defaultdict
from pathlib import Path

from simulation.model.clock import SimProcess
from simulation.model.state import NOT_FINITE, SimLocalBuffers, step_at

from rankguard.launcher.controller.placement import ranks_on
from rankguard.launcher.snapshots.store import Snapshot, SnapshotStore
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import generation_of, snapshot_id
from rankguard.state.memory.copies import ready_report
from rankguard.state.memory.holdings import NO_SNAPSHOT

_MIRROR_SECONDS = 0.05


class SimDisk:
    """The folder of checkpoints that all hosts share."""

    def __init__(self):
        self.drafts = defaultdict(dict)
        self.published = {}  # rank files, by commit index


class SimSnapshots:
    def __init__(self, job, agent):
        self.store = SnapshotStore()
        self.mirrors = {}  # the local buffers of the replicated host's ranks
        self._job = job
        self._agent = agent
        self._placement = agent.placement
        self._disk = job.disk
        self._generation = 0
        self._bad_state = False
        self._mirror_due = False
        self._filling = {}  # by snapshot id
        self._to_check = []
        self._to_write = []
        self._written = pb.WrittenCheckpoint()
        self._done_commit = 0
        self._wanted_commit = 0
        self._answering = []  # the first is under way
        self._tasks = []

    def close(self):
        self.store = SnapshotStore()
        self.mirrors = {}
        for task in self._tasks:
            task.alive = False

    def open(self, fresh):
        if fresh:
            self._load(snapshot_id(0, 0), NO_SNAPSHOT)
        elif buddy := self._buddy():
            for rank, memory in self._agent.memory.items():
                memory.local_buffers.points = dict(buddy.snapshots.mirrors.get(rank, {}))
            self.mirror_soon()

    def rank_file(self, saved, rank):
        return self.store.regions_of(saved.snapshot.id).get(rank)

    def in_memory(self):
        """Every snapshot that takes memory here."""
        stored = (*self.store.own.values(), *self.store.replicas.values())
        return [*stored, *self._filling.values(), *self._to_check, *self._to_write]

    # For workers

    def is_due(self, snapshot):
        behind = self._to_check or (self._placement.several and self._bad_state)
        return generation_of(snapshot) == self._generation and not behind

    def holdings(self):
        return self.store.holdings(self._placement.buddy, self._unwritten(), self._written.commit_index).as_numbers()

    def make_room(self, snapshot, keep):
        """Says whether there is room now."""
        if generation_of(snapshot) != self._generation:
            return False
        self._drop_all_but(keep)
        return self._unwritten() <= {keep}

    def take(self, number, rank, copy, to_disk):
        snapshot = self._filling.setdefault(number, self._blank(number, copy.commit_index, to_disk=to_disk))
        snapshot.regions[rank] = copy
        self._job.snapshot_checker.note_taken(self._agent, snapshot)
        if to_disk:
            self._wanted_commit = copy.commit_index
        if len(snapshot.regions) == len(self._agent.memory):
            self._queue(self._to_check, self._filling.pop(number), self._check)

    def mirror_soon(self):
        if self._placement.several and not self._mirror_due:
            self._mirror_due = True
            self._job.clock.after(_MIRROR_SECONDS, self.mirror)

    def mirror(self):
        self._mirror_due = False
        if buddy := self._buddy_snapshots():
            buddy.mirrors |= {rank: dict(memory.local_buffers.points) for rank, memory in self._agent.memory.items()}

    # Orders

    def complete_form(self, order):
        form = order.form
        self._generation = order.generation
        self._bad_state = False
        self._filling = {}
        if form.HasField("saved") or not form.commit_index:
            self.store.go_back_to(form.saved.snapshot.id if form.commit_index else NO_SNAPSHOT, form.commit_index)
            self._job.snapshot_checker.note_gone_back()
            self.mirrors.clear()
        if form.saved.snapshot.path:
            self._note_read(form.commit_index)
        form.snapshot_step = max((s.step for s in (*self._to_check, self.store.newest) if s), default=-1)
        coming = [snapshot.commit_index for snapshot in (*self._to_check, *self._to_write) if snapshot.to_disk]
        self._wanted_commit = max([self._done_commit, *coming])
        form.checkpoint_commit = self._wanted_commit
        form.checkpoint_step = self._wanted_commit - 1

    def answer(self, work, stream):
        def reply():
            while self._answering[0] is not work:
                yield 0.05
            stream.up.send((yield from work))
            del self._answering[0]

        self._answering.append(work)
        self._start(reply())

    def list_saved(self, order):
        list_saved = order.list_saved
        new_id = snapshot_id(order.generation, 0)
        while self._to_check or not (list_saved.finish_writes or self._agent.prepared):
            yield 0.05
        if list_saved.finish_writes or list_saved.from_disk:
            self._generation = -1
            self._filling = {}
        needs_room = list_saved.from_disk or list_saved.HasField("final_snapshot")
        asks = needs_room and not list_saved.HasField("keep")
        while self._to_write and not asks and (list_saved.finish_writes or list_saved.from_disk):
            yield 0.05
        if list_saved.HasField("final_snapshot") and not asks:
            self._final_snapshot(list_saved.final_snapshot, new_id, list_saved.keep)
        while self._to_check:
            yield 0.05
        loaded = self._load(new_id, list_saved.keep, list_saved.no_newer) if list_saved.from_disk and not asks else None
        saved_list = pb.SavedList(
            serial=list_saved.serial,
            asks_what_to_keep=asks,
            loaded=loaded,
            snapshots=self.store.held(),
            written=self._written,
            wanted_commit=self._wanted_commit,
        )
        return pb.AgentMessage(saved_list=saved_list)

    def persist(self, persist):
        if persist.HasField("saved"):
            saved = persist.saved
            held = self.store.regions_of(saved.snapshot.id)
            ours = [
                rank_file
                for rank_file, place in sorted(saved.rank_files.items())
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

    def ready_from_memory(self, rank):
        if memory := self._agent.memory.get(rank):
            ready = ready_report(memory.handover, memory.local_buffers)
        else:
            ready = ready_report([], SimLocalBuffers(self._job.config.part_of(rank), self.mirrors.get(rank, {})))
        ready.report_from_memory = True
        return ready

    # In the background

    def _start(self, work):
        self._tasks.append(SimProcess(self._job.clock, work))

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
            self._job.checker.note_found_bad(generation_of(snapshot.id))
            self._agent.report(pb.Report(rank=rank, generation=generation_of(snapshot.id), bad_state=fault))
            return
        self._job.checker.note_saved(self._agent, snapshot)
        self.store.add(snapshot)
        self._job.snapshot_checker.check(self._agent)
        if snapshot.to_disk:
            self._queue(self._to_write, snapshot, self._write)
        if self._generation >= 0 and self._placement.several:
            yield 0.1 * self._job.random.random()
            if buddy := self._buddy_snapshots():
                buddy.receive(snapshot, self.store.kept)
                snapshot.replicated_to = self._placement.buddy.agent
            else:
                self._job.snapshot_checker.note_not_replicated()
        self._agent.send(save_result=pb.SaveResult(commit_index=snapshot.commit_index, step=snapshot.step))

    def receive(self, snapshot, keep):
        self.store.make_room_for_replica(keep, snapshot.id)
        self._job.snapshot_checker.check(self._agent)
        for rank, copy in snapshot.regions.items():
            self.store.add_replica(snapshot.held(), rank, copy)
        self._job.snapshot_checker.check(self._agent)

    def _unwritten(self):
        return {snapshot.id for snapshot in self._to_write}

    def _drop_all_but(self, keep):
        self.store.make_room(keep)
        self._job.snapshot_checker.check(self._agent)

    def _write(self, snapshot):
        yield self._job.random.choice((0.2, 0.2, 1.5)) * self._job.random.random()
        self._job.checker.note_saved(self._agent, snapshot)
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

    def _final_snapshot(self, final_snapshot, new_id, keep):
        """Each rank's file takes its bytes from the writer of its part."""
        job = self._job
        replicated_host = self._placement.replicated_host
        snapshot = self._blank(new_id, final_snapshot.commit_index)
        if replicated_host.vacant:
            self.store.make_room_for_replica(keep)
        self._drop_all_but(keep)
        for rank in (*self._agent.memory, *(ranks_on(replicated_host) if replicated_host.vacant else ())):
            writer = final_snapshot.writers[job.config.part_of(rank)]
            host = job.agents[self._placement.slot_with(writer).agent]
            snapshot.regions[rank] = next(
                (copy for copy in host.copies_of(writer) if copy.commit_index == final_snapshot.commit_index), None
            )
        if all(snapshot.regions.values()):
            self._queue(self._to_check, snapshot, self._check)

    def _load(self, new_id, keep, no_newer=""):
        commit_indices = [
            commit_index
            for commit_index in self._disk.published
            if not no_newer or _path(commit_index).name <= no_newer
        ]
        if not (commit_index := max(commit_indices, default=0)):
            return ""
        rank_files = {rank: self._disk.published[commit_index][rank] for rank in self._agent.memory}
        self._drop_all_but(keep)
        self.store.add(self._blank(new_id, commit_index, regions=rank_files, read_from=_path(commit_index)))
        self._job.snapshot_checker.check(self._agent)
        self._note_read(commit_index)
        return _path(commit_index).name

    def _note_read(self, commit_index):
        path = str(_path(commit_index))
        self._written = pb.WrittenCheckpoint(commit_index=commit_index, step=step_at(commit_index), path=path)
        self._done_commit = commit_index

    def _blank(self, number, commit_index, **fields):
        return Snapshot(number, commit_index, step_at(commit_index), self._job.config.world_size, **fields)

    def _buddy(self):
        """Its agent, if that can be reached."""
        slot = self._placement.buddy
        if not slot:
            return None
        buddy = self._job.agents[slot.agent]
        now = self._job.clock.now
        return buddy if all(agent.alive and agent.partitioned_until <= now for agent in (buddy, self._agent)) else None

    def _buddy_snapshots(self):
        """If the buddy takes this host for its replicated host."""
        buddy = self._buddy()
        slot = buddy and buddy.placement.replicated_host
        return buddy.snapshots if slot and slot.agent == self._agent.name and not slot.vacant else None


def _path(commit_index):
    return Path(f"ckpt/step_{step_at(commit_index):08d}")
