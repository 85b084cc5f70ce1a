"""A supervised worker, after worker/recovery/loop.py, sentry.py, ledger.py and errands.py."""

from collections import deque

from simulation.clock import Pipe
from simulation.process import Process
from simulation.state import DOUBTED, HALF_WRITTEN, Copy, holdings, step_at

from rankguard.faults.classify import from_exception
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import snapshot_id

_ECHO = from_exception(RuntimeError("Connection closed by peer"))
_INTERRUPTIBLE = ("rebuild group", "resume", "step")
_PAGE_PHASES = {"step": pb.STEP, "gate": pb.VOTE, "update": pb.UPDATE, "tail": pb.TAIL, "snapshot": pb.SAVING}
_PAGE_PHASES |= {"finished": pb.VOTE, "clean": pb.RECOVERY}
_TRIAL_STEPS = 2
_STUCK_SECONDS, _STUCK_SHARE = 5.0, 0.03


class Failure(Exception):
    """With no fault, it is the interruption that follows a Stop."""

    def __init__(self, fault=None):
        self.fault = fault


class Worker(Process):
    def __init__(self, job, agent, rank):
        self.agent, self.rank, self.memory = agent, rank, agent.memory[rank]
        self.inbox = Pipe(job, self._obey, 0.003)
        self.phase, self.group, self.port = "boot", None, 0
        self.live = None  # what the script's objects hold, once the repair is done
        self.kept = list(self.memory.handover)
        self.unfit = self.stopping = self.in_doubt = False
        self._job, self._setup, self._random = job, job.setup, job.random
        self._orders, self._settle, self._undo = deque(), None, None
        self._pristine, self._loops_begun, self._intact = True, 0, True
        self._hears_echoes = self._random.random() < 0.7  # a death frees only the neighbours in the ring
        super().__init__(job, self._run())

    def copies(self):
        """Those that the worker takes to be whole."""
        if self.live is None:
            return self.kept
        return [copy for copy in (self._intact and self.live, self._undo) if copy and copy.commit_index]

    def die(self, quietly=False):
        self.alive = False
        if self.group and not quietly:
            self.group.break_up()

    def fail(self, fault):
        if fault.kind == "device":
            self.live, self._undo = Copy(self.memory.commit_index, DOUBTED), None
            self.kept, self.unfit = [], fault.sticky
        self.throw(Failure(fault))

    # The monitor thread

    def _obey(self, order):
        if not self.alive:
            return
        body, memory = order.WhichOneof("body"), self.memory
        if body == "resolve_vote":
            self._settle = order.resolve_vote
        else:
            self._orders.append(order)
        if body == "form":
            self._settle, memory.passed, memory.generation = None, order.form.commit_index, order.generation
        elif body == "stop":
            self.stopping, memory.generation = True, order.generation
            self._send(halted=pb.Halted(passed=memory.passed))
            if self.group:
                self.group.break_up()
            if self.phase in _INTERRUPTIBLE:
                self.throw(Failure())
        self.wake()

    def _send(self, **body):
        self.agent.report(pb.Report(**{"rank": self.rank, "generation": self.memory.generation, **body}))

    def _report(self, fault):
        if fault and (fault.kind == "device" or not self.stopping):
            told = pb.Fault(step=step_at(self.memory.commit_index))
            told.MergeFrom(fault)
            self._send(fault=told)

    def _reached(self, stage):
        if stage == pb.STOP or not self.stopping:
            self._send(stage_done=pb.StageDone(stage=stage))

    # The main thread

    def _run(self):
        yield self._spend("boot", 0.5)
        while True:
            order = yield from self._await_form()
            try:
                yield from self._attempt(order)
                break
            except Failure as failure:
                fault = failure.fault
            if self.phase == "step" and not fault and self._random.random() < _STUCK_SHARE:
                yield from self._stick()
            self._enter("stop")
            self._report(fault)
            yield from self._clean(distrust=fault is not None and fault.kind == "device")
        self.group, self.live, self.kept = None, None, []
        yield self._spend("exit", 0.1)
        self.agent.note_exit(self, 0)

    def _await_form(self):
        ready = holdings(self._setup, self.rank, self.kept, self.memory.local_buffers)
        ready.peer_port = self.port = next(self._job.ports)
        ready.pristine, ready.loops_begun = self._pristine, self._loops_begun
        self._enter("ready")
        self._send(ready=ready)
        while not (order := (yield from self._next_order())).HasField("form"):
            pass
        return order

    def _attempt(self, order):
        form, memory = order.form, self.memory
        self.kept = [
            copy for copy in self.kept if copy.commit_index <= form.commit_index and not form.HasField("saved")
        ]
        memory.commit_index, memory.phase = form.commit_index, pb.SETUP
        if not form.commit_index:
            memory.local_buffers.clear()
        self.group = self._job.group_for(order)
        self.group.members[self.rank] = self
        self._check()
        yield self._spend("rebuild group", 0.03)
        yield from self._meet(("join",))
        self._job.referee.note_joined(self)
        self._reached(pb.REBUILD_GROUP)
        copy = yield from self._repair(form)
        self._pristine = False
        saves = yield from self._meet(("saves",), (form.snapshot_step, form.checkpoint_step))
        self._snapshot_step, self._checkpoint_step = map(min, zip(*saves, strict=True))
        self._snapshots = snapshot_id(order.generation, 0)
        self._reached(pb.REPAIR)
        yield self._spend("resume", 0.05)
        self.live, self._intact, self._undo, self.kept, memory.handover = copy, True, None, [], []
        self._loops_begun = 1
        if form.commit_index:
            self._write_slot(form.commit_index, True)
        yield from self._meet(("muster",))
        self._reached(pb.RESUME)
        while step_at(memory.commit_index) < self._setup.steps:
            yield from self._actions()
            yield from self._step()
        if self._setup.checkpoint_steps and self._checkpoint_step < self._setup.steps:
            yield from self._snapshot(to_disk=True)
        self._enter("finished")
        self._send(finished=pb.Finished(), generation=order.generation)
        if not (yield from self._next_order()).HasField("release"):
            raise Failure

    def _repair(self, form):
        referee, own = (
            self._job.referee,
            next((copy for copy in self.kept if copy.commit_index == form.commit_index), None),
        )
        self.group.offers[self.rank] = own
        yield self._spend("repair", 0.05)
        if form.HasField("saved"):
            snapshot_server = self._job.agent_at(form.saved.rank_files[self.rank].snapshot_server)
            own = self.agent.vault.rank_file(form.saved, self.rank) or snapshot_server.vault.rank_file(
                form.saved, self.rank
            )
            if not (own or snapshot_server.alive):
                raise Failure(_ECHO)
            referee.note_restored(self, form.commit_index, own, "saved state")
            self.memory.local_buffers = {form.commit_index: True}
            return own
        if not form.commit_index:
            return Copy(0)
        yield from self._meet(("transfers",))
        donor = next((transfer.donor for transfer in form.transfers if transfer.receiver == self.rank), self.rank)
        own = self.group.offers[donor]
        referee.note_donated(self, form.commit_index, own, donor)
        self.kept = [own, *(older for older in self.kept if older.commit_index < form.commit_index)]
        return own

    def _step(self):
        commit_index, memory = self.memory.commit_index + 1, self.memory
        self._check()
        yield self._spend("step", 0.2)
        self._write_slot(commit_index, False)
        yield from self._vote(commit_index)
        before = self.live
        may_undo = self._setup.personal_updates or step_at(before.commit_index) < _TRIAL_STEPS
        self.live, self._undo, self._intact = Copy(commit_index, HALF_WRITTEN), before if may_undo else None, False
        yield self._spend("update", 0.03)
        self.live, self._intact, memory.commit_index = (
            Copy(commit_index, before.flaw or self.group.poison_at(commit_index)),
            True,
            commit_index,
        )
        self._write_slot(commit_index, True)
        memory.steps += [step_at(before.commit_index)] * (commit_index > 1)
        self._job.referee.note_commit(self)
        yield self._spend("tail", 0.01)

    def _vote(self, commit_index):
        self._enter("gate")
        try:
            yield from self._meet(("gate", commit_index))
        except Failure as failure:  # others may have passed, so it keeps its gradients and asks
            self._report(failure.fault)
            self.in_doubt = True
            while not self._settle:
                yield
            self.in_doubt = False
            self._job.referee.note_settled(self, commit_index, self._settle.passed)
            if self._settle.passed < commit_index:
                raise Failure from None
        self.memory.passed = self.group.passed[self.rank] = commit_index

    def _actions(self):
        setup, step = self._setup, step_at(self.memory.commit_index)
        to_disk = _is_due(setup.checkpoint_steps, max(self._checkpoint_step, 0), step)
        first = (setup.snapshot_steps or setup.checkpoint_steps) and self._snapshot_step < 0
        if self.memory.commit_index and (to_disk or first or _is_due(setup.snapshot_steps, self._snapshot_step, step)):
            yield from self._snapshot(to_disk)

    def _snapshot(self, to_disk):
        vault, self._snapshots = self.agent.vault, self._snapshots + 1
        yield self._spend("snapshot", 0.01)
        while not vault.has_room_for(self._snapshots):
            self._check()
            yield
        self._check()
        common = -1
        if self._setup.hosts > 1:
            secured = yield from self._meet(("snapshot", self._snapshots), vault.secured)
            common = secured[0] if len(set(secured)) == 1 else -1
        vault.take(self._snapshots, self.rank, self.live, to_disk, common)
        self._snapshot_step = step_at(self.memory.commit_index)
        self._checkpoint_step = self._snapshot_step if to_disk else self._checkpoint_step

    def _stick(self):
        self.unfit = True
        self._enter("stuck")
        self._job.seen["stuck rank"] += 1
        yield _STUCK_SECONDS
        self.memory.handover = self.copies()
        self._send(stuck=pb.Stuck())
        while True:
            yield

    def _clean(self, distrust):
        while not self.stopping:
            yield
        self.group.break_up()
        yield 0.01 * self._random.random()
        self._reached(pb.STOP)
        self.kept, self.live = [] if distrust else self.copies(), None
        yield self._spend("clean", 0.2)
        self.group, self.stopping = None, False

    def _meet(self, name, value=None):
        """A collective. Its result reaches the ranks one by one, so a fault can split it."""
        group = self.group
        meeting = group.arrive(name, value)
        while not group.is_over(meeting):
            self._check()
            if group.broken and self._hears_echoes:
                yield 0.01 * self._random.random()
                raise Failure(_ECHO)
            yield
        yield 0.01 * self._random.random()
        self._check()
        if group.broken and self._random.random() < 0.5:
            raise Failure(_ECHO)
        return meeting

    def _next_order(self):
        while not self._orders:
            yield
        return self._orders.popleft()

    def _check(self):
        if self.stopping:
            raise Failure

    def _write_slot(self, commit_index, updated):
        self.memory.write_slot(commit_index, updated)
        self.agent.vault.mirror_soon()

    def _enter(self, phase):
        self.phase, self.memory.phase = phase, _PAGE_PHASES.get(phase, self.memory.phase)
        self._job.trace(self, phase)
        self._job.faults.note_moment(phase, self)

    def _spend(self, phase, most_seconds):
        self._enter(phase)
        return most_seconds * (0.2 + 0.8 * self._random.random())


def _is_due(period, last, step):
    return bool(period) and step // period > last // period
