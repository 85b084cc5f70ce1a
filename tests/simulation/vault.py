"""A host's saved state, after launcher/saving/. The shelf of snapshots is the production one."""

from collections import defaultdict
from pathlib import Path

from simulation.process import Process
from simulation.state import NOT_FINITE, holdings, step_at

from rankguard.launcher.controller.placement import ranks_on
from rankguard.launcher.snapshots.store import Shelf, Snapshot
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import generation_of, snapshot_id

_MIRROR_SECONDS = 0.05


class Disk:
    """The folder of checkpoints that all hosts share."""

    def __init__(self):
        self.drafts = defaultdict(dict)
        self.published = {}  # images, by mark


class Vault:
    def __init__(self, job, agent):
        self.shelf, self.mirrors, self.secured = Shelf(), {}, -1
        self._job, self._agent, self._lineup, self._disk = job, agent, agent.lineup, job.disk
        self._generation, self._spoilt, self._mirror_due = 0, False, False
        self._filling, self._to_check, self._to_write = {}, [], []
        self._written, self._done_mark, self._wanted_mark = pb.Written(), 0, 0
        self._tasks = []

    def close(self):
        self.shelf, self.mirrors = Shelf(), {}
        for task in self._tasks:
            task.alive = False

    def open(self, fresh):
        if fresh:
            self._load(snapshot_id(0, 0))
        elif buddy := self._buddy():
            for rank, memory in self._agent.memory.items():
                memory.slots = dict(buddy.vault.mirrors.get(rank, {}))
            self.mirror_soon()

    def image(self, saved, rank):
        return self.shelf.regions_of(saved.snapshot.id).get(rank)

    # For workers

    def has_room_for(self, snapshot):
        behind = self._lineup.several and (self._to_check or self._spoilt)
        return generation_of(snapshot) == self._generation and not behind

    def take(self, number, rank, copy, to_disk, common):
        if generation_of(number) != self._generation:
            return
        snapshot = self._filling.setdefault(number, self._blank(number, copy.mark, to_disk=to_disk))
        snapshot.regions[rank] = copy
        self._wanted_mark = copy.mark if to_disk else self._wanted_mark
        if len(snapshot.regions) == len(self._agent.memory):
            if common > 0:
                self.shelf.note_common(common)
            self._queue(self._to_check, self._filling.pop(number), self._check)

    def mirror_soon(self):
        if self._lineup.several and not self._mirror_due:
            self._mirror_due = True
            self._job.clock.after(_MIRROR_SECONDS, self.mirror)

    def mirror(self):
        self._mirror_due = False
        if vault := self._vault_of_buddy():
            vault.mirrors |= {rank: dict(memory.slots) for rank, memory in self._agent.memory.items()}

    # Orders

    def complete_form(self, order):
        form = order.form
        self._generation, self._spoilt, self._filling = order.generation, False, {}
        if form.HasField("saved") or not form.mark:
            self.shelf.keep_only(form.saved.snapshot.id if form.mark else None)
            self.mirrors.clear()
        if form.saved.snapshot.path:
            self._note_read(form.mark)
        form.snapshot_step = max((s.step for s in (*self._to_check, self.shelf.newest) if s), default=-1)
        coming = [snapshot.mark for snapshot in (*self._to_check, *self._to_write) if snapshot.to_disk]
        self._wanted_mark = max([self._done_mark, *coming])
        form.checkpoint_step = self._wanted_mark - 1

    def answer(self, work, line):
        def reply():
            line.up.send((yield from work))

        self._start(reply())

    def recall(self, order):
        recall, new_id = order.recall, snapshot_id(order.generation, 0)
        while self._to_check or not (recall.closing or self._agent.prepared):
            yield 0.05
        if recall.closing:
            self._generation, self._filling = -1, {}
        if recall.HasField("salvage"):
            self._salvage(recall.salvage, new_id)
        while self._to_check or (self._to_write and (recall.closing or recall.from_disk)):
            yield 0.05
        loaded = self._load(new_id, recall.no_newer) if recall.from_disk else None
        held, written, wanted = self.shelf.held(), self._written, self._wanted_mark
        recalled = pb.Recalled(serial=recall.serial, loaded=loaded, snapshots=held, written=written, wanted_mark=wanted)
        return pb.AgentMessage(recalled=recalled)

    def persist(self, persist):
        if persist.HasField("saved"):
            saved, held = persist.saved, self.shelf.regions_of(persist.saved.snapshot.id)
            ours = [image for image, place in enumerate(saved.images) if place.depot == self._lineup.seat.depot]
            shares = [(saved.snapshot, {image: held[image] for image in ours})]
        else:
            shares = [(held, self.shelf.regions_of(held.id)) for held in self.shelf.held()]
        for held, images in sorted(shares, key=lambda share: -share[0].id):
            if images and (persist.HasField("saved") or held.mark > max(self._disk.published, default=0)):
                self._queue(self._to_write, self._blank(held.id, held.mark, regions=images), self._write)
            while self._to_write:
                yield 0.05
        return pb.AgentMessage(persisted=pb.Persisted(written=self._written))

    def left_by(self, rank):
        memory = self._agent.memory.get(rank)
        copies, slots = (memory.handover, memory.slots) if memory else ([], self.mirrors.get(rank, {}))
        ready = holdings(self._job.setup, rank, copies, slots)
        ready.stand_in = True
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
            self._spoilt = generation_of(snapshot.id) == self._generation
            fault = pb.Fault(kind="result", step=snapshot.step, message="w is not finite", spoilt=True, anonymous=True)
            rank = min(self._agent.memory)
            self._job.referee.note_found_bad(generation_of(snapshot.id))
            self._agent.report(pb.Report(rank=rank, generation=generation_of(snapshot.id), spoilt=fault))
            return
        self._job.referee.note_saved(self._agent, snapshot)
        self.shelf.add(snapshot)
        if not self._lineup.several:
            self.shelf.note_common(snapshot.id)
        if snapshot.to_disk:
            self._queue(self._to_write, snapshot, self._write)
        if self._generation >= 0 and self._lineup.several:
            yield 0.1 * self._job.random.random()
            if vault := self._vault_of_buddy():
                for rank, copy in snapshot.regions.items():
                    vault.shelf.add_for_ward(snapshot.held(), rank, copy)
                self.secured = snapshot.id
        self._agent.send(stored=pb.Stored(mark=snapshot.mark, step=snapshot.step))

    def _write(self, snapshot):
        yield 0.2 * self._job.random.random()
        self._job.referee.note_saved(self._agent, snapshot)
        draft = self._disk.drafts[self._lineup.roster.job, snapshot.id]
        draft |= snapshot.regions
        self._done_mark = snapshot.mark
        if len(draft) == snapshot.images:
            self._disk.published[snapshot.mark] = draft
            self._note_read(snapshot.mark)
            self._agent.send(stored=pb.Stored(mark=snapshot.mark, step=snapshot.step, on_disk=True, path="ckpt"))

    def _salvage(self, salvage, new_id):
        """Each rank's image takes its bytes from the writer of its part."""
        job, ward = self._job, self._lineup.ward
        snapshot = self._blank(new_id, salvage.mark)
        for rank in (*self._agent.memory, *(ranks_on(ward) if ward.vacant else ())):
            writer = salvage.writers[job.setup.part_of(rank)]
            host = job.agents[self._lineup.seat_with(writer).agent]
            snapshot.regions[rank] = next((copy for copy in host.copies_of(writer) if copy.mark == salvage.mark), None)
        if all(snapshot.regions.values()):
            self._queue(self._to_check, snapshot, self._check)

    def _load(self, new_id, no_newer=""):
        marks = [mark for mark in self._disk.published if not no_newer or _path(mark).name <= no_newer]
        if not (mark := max(marks, default=0)):
            return ""
        images = {rank: self._disk.published[mark][rank] for rank in self._agent.memory}
        self.shelf.add(self._blank(new_id, mark, regions=images, read_from=_path(mark)))
        self._note_read(mark)
        return _path(mark).name

    def _note_read(self, mark):
        self._written, self._done_mark = pb.Written(mark=mark, step=step_at(mark), path=str(_path(mark))), mark

    def _blank(self, number, mark, **fields):
        return Snapshot(number, mark, step_at(mark), self._job.setup.world_size, **fields)

    def _buddy(self):
        """If it can be reached."""
        seat, now = self._lineup.buddy, self._job.clock.now
        buddy = seat and self._job.agents[seat.agent]
        return buddy if buddy and all(a.alive and a.apart_until <= now for a in (buddy, self._agent)) else None

    def _vault_of_buddy(self):
        """If it takes this host for its ward."""
        ward = (buddy := self._buddy()) and buddy.lineup.ward
        return buddy.vault if ward and ward.agent == self._agent.name and not ward.vacant else None


def _path(mark):
    return Path(f"ckpt/step_{step_at(mark):08d}")
