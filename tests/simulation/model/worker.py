"""A worker. Its threads, its collectives and the script are modelled, and its decisions are the product's own.

These are: its phases (PhaseMachine); the vote (check_agreement); what it does and reports after a fault
(StopProtocol); the commit and which copies are whole (CommitState, KeptCopies, ready_report); and when it takes a
snapshot (ActionSchedule). The methods here follow worker/recovery_loop.py and worker/monitor/.
"""

import functools
from collections import deque
from dataclasses import replace

from simulation.model.clock import SimProcess
from simulation.model.network import SimChannel
from simulation.model.state import HALF_WRITTEN, NOT_FINITE, ON_FAILED_DEVICE, SimCopy, step_at

from rankguard.errors import ResultError
from rankguard.faults.classify import from_exception
from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import snapshot_id
from rankguard.state.memory.copies import ready_report
from rankguard.state.memory.holdings import snapshot_to_keep
from rankguard.state.memory.local_buffers import StepPoint
from rankguard.worker.monitor.stop_protocol import Interrupted, StopProtocol
from rankguard.worker.phases import OnStop, Phase, PhaseMachine, Trigger
from rankguard.worker.recovery.kept_copies import KeptCopies
from rankguard.worker.step.action_schedule import ActionSchedule, last_saves
from rankguard.worker.step.commit_state import CHEAP_COPY_BYTES, CommitState
from rankguard.worker.step.cursor import Cursor
from rankguard.worker.step.vote import Vote, check_agreement

_PEER_CLOSED = "Connection closed by peer"
_STUCK_SHARE = 0.03  # of the interruptions in a step
_ENFORCE_SECONDS = 0.05


class FrameworkError(RuntimeError):
    """What a device or a collective raises. Any other RuntimeError is a bug, and fails the seed."""


@functools.cache
def fault_of(error_type, text):
    """Cached, since classifying takes longer than a simulated step."""
    return from_exception(error_type(text))


class SimWorker(SimProcess):
    def __init__(self, job, agent, rank):
        self.agent = agent
        self.rank = rank
        self.memory = agent.memory[rank]
        self.inbox = SimChannel(job, self._obey, latency=0.003)
        self.moment = "boot"  # for the faults to wait for
        self.group = None
        self.live = None  # what the script's objects really hold, once the repair is done
        self.has_bad_loss = False
        self.is_unusable = False  # the process is stuck, or its device has failed for good
        self.phases = PhaseMachine(self.memory)
        self.stop = StopProtocol(self.memory, self.phases)
        self.kept = KeptCopies([replace(copy) for copy in self.memory.handover])
        self._commits = None  # once the repair is done
        self._job = job
        self._config = job.config
        self._random = job.random
        self._orders = deque()
        self._has_entered = False
        self._loops_begun = 0
        self._notices_deaths = self._random.random() < 0.7  # a death frees only the neighbours in the ring
        super().__init__(job.clock, self._run())

    def copies(self):
        """Those that the worker takes to be whole."""
        return self.kept.whole_copies(self._commits)

    def die(self, quietly=False):
        self.alive = False
        if self.group and not quietly:
            self.group.abort()

    def fail(self, text):
        fault = fault_of(FrameworkError, text)
        if fault.kind == FaultKind.DEVICE:
            self.is_unusable = fault.sticky
            for copy in filter(None, (self.live, *self.copies())):
                copy.flaw = ON_FAILED_DEVICE
        self.throw(FrameworkError(text))

    # The monitor thread

    def _obey(self, order):
        if not self.alive:
            return
        body = order.WhichOneof("body")
        if body == "resolve_vote":
            self.stop.resolution = order.resolve_vote
        else:
            self._orders.append(order)
        if body == "form":
            self.stop.note_form(order)
        elif body == "stop":
            self._send(halted=self.stop.note_stop(order, self._clock.now))
            self._enforce_stop()
        self.wake()

    def _enforce_stop(self):
        stop = self.stop
        now = self._clock.now
        if not (self.alive and stop.stopping):
            return
        if stop.should_abort(now):
            self._abort()
        if stop.give_up_if_stuck(now, cannot_come_out=False):
            self.memory.handover = self.copies()
            self._send(stuck=pb.Stuck())
            return
        if stop.should_interrupt(now) and self.moment != "stuck":
            self._interrupt()
        if self.phases.on_stop is not OnStop.NOTHING:
            self._clock.after(_ENFORCE_SECONDS, self._enforce_stop)

    def _abort(self):
        self.stop.aborted = True
        if self.group:
            self.group.abort()

    def _interrupt(self):
        if self.moment == "step" and self._random.random() < _STUCK_SHARE:
            self._job.seen["stuck rank"] += 1
            self.is_unusable = True
            self.block_forever()
            self._enter("stuck")
        else:
            self.throw(Interrupted())

    # The recovery loop

    def _run(self):
        yield self._spend("boot", 0.5)
        fault = None
        while self.phases.current is not Phase.RELEASED:
            if self.phases.current is Phase.STOPPING:
                yield from self._stop()
                yield from self._clean(fault)
            order = yield from self._report_ready()
            try:
                yield from self._rebuild_group(order)
                copy = yield from self._repair(order.form)
                yield from self._resume(order, copy)
                yield from self._train()
                yield from self._finish(order)
            except (Interrupted, FrameworkError, ResultError) as error:
                self.phases.fire(Trigger.FAIL)
                self._enter("stop")
                fault = self._report_error(error)
        self.group = None
        self._drop_attempt()
        yield self._spend("exit", 0.1)
        self.agent.note_exit(self, 0)

    def _stop(self):
        while not self.stop.stopping:
            yield
        self._abort()
        yield 0.01 * self._random.random()
        self._report_stage(pb.STOP)
        self.phases.fire(Trigger.DONE)

    def _clean(self, fault):
        self.kept.keep_after_stop(self._commits, fault)
        self._job.checker.note_cleaned(self)
        self._drop_attempt()
        yield self._spend("clean", 0.2)
        self.group = None
        self.stop.reset()
        self.phases.fire(Trigger.DONE)

    def _drop_attempt(self):
        self.live = None
        self.has_bad_loss = False
        self._commits = None

    def _report_ready(self):
        """Returns the FormGroup order."""
        ready = ready_report(self.kept.copies, self.memory.local_buffers)
        ready.peer_port = next(self._job.ports)
        ready.pristine = not self._has_entered
        ready.loops_begun = self._loops_begun
        self._enter("ready")
        self._send(ready=ready)
        while True:
            order = yield from self._next_order()
            if order.HasField("form"):
                return order

    def _rebuild_group(self, order):
        self.kept.note_form(order.form)
        self.memory.commit_index = order.form.commit_index
        if order.form.commit_index == 0:
            self.memory.local_buffers.points.clear()
        self.group = self._job.group_for(order)
        self.group.members[self.rank] = self
        self.phases.fire(Trigger.FORM_GROUP)
        self._check()
        yield self._spend("rebuild group", 0.03)
        yield from self._all_gather(("join",))
        self._job.checker.note_joined(self)
        self._report_stage(pb.REBUILD_GROUP)

    def _repair(self, form):
        """Returns the copy to go on from."""
        yield self._spend("repair", 0.05)
        if form.HasField("saved"):
            return self._read_saved(form)
        if form.commit_index == 0:
            return SimCopy(0, self._config.part_of(self.rank), portable=not self._config.effects_differ)
        offers = yield from self._all_gather(("transfers",), self._offer(form))
        donor = next((transfer.donor for transfer in form.transfers if transfer.receiver == self.rank), self.rank)
        self._job.checker.note_donated(self, form.commit_index, offers[donor], donor)
        copy = replace(offers[donor])
        self.kept.note_received(copy)
        return copy

    def _offer(self, form):
        copy = self.kept.at(form.commit_index)
        return copy and replace(copy)

    def _read_saved(self, form):
        server = self._job.agent_at(form.saved.rank_files[self.rank].snapshot_server)
        copy = self.agent.snapshots.rank_file(form.saved, self.rank) or server.snapshots.rank_file(
            form.saved, self.rank
        )
        if not (copy or server.alive):
            raise FrameworkError(_PEER_CLOSED)
        self._job.checker.note_restored(self, form.commit_index, copy, "saved state")
        self.memory.local_buffers.points = {form.commit_index: StepPoint.STEP_START}
        return replace(copy)

    def _resume(self, order, copy):
        self.phases.fire(Trigger.DONE)
        self._has_entered = True
        saves_by_rank = yield from self._all_gather(("saves",), last_saves(order.form))
        self._schedule = ActionSchedule(self._config.spec.schedule, saves_by_rank)
        self._snapshot_id = snapshot_id(order.generation, 0)
        self.phases.fire(Trigger.DONE)
        self._check()
        self._report_stage(pb.REPAIR)
        yield self._spend("resume", 0.05)
        self._loops_begun = 1
        self.live = replace(copy)
        self._cursor = Cursor(update_is_rank_specific=self._config.rank_specific_updates)
        self._move_cursor(copy.commit_index)
        self._commits = CommitState(self.memory, self.phases, self._cursor, self._view_live, changed_items=list)
        if copy.commit_index:
            self.phases.fire(Trigger.RESUME)
            self._save_local_state(copy.commit_index, StepPoint.STEP_START)
            self._commits.resume(copy)
            self.phases.fire(Trigger.DONE)
        self.kept.clear()
        self.memory.handover = []
        yield from self._all_gather(("barrier",))
        self._report_stage(pb.RESUME)

    def _finish(self, order):
        self.phases.fire(Trigger.RETURN)
        yield from self._all_gather(("final vote",))
        self.phases.fire(Trigger.PASS)
        if self._schedule.needs_final_checkpoint(self._cursor):
            yield from self._snapshot(to_disk=True)
        self.phases.fire(Trigger.FINISH)
        self._enter("finished")
        self._send(finished=pb.Finished(), generation=order.generation)
        if not (yield from self._next_order()).HasField("release"):
            raise Interrupted
        self.phases.fire(Trigger.DONE)

    # The training loop

    def _train(self):
        while True:
            self.phases.fire(Trigger.NEXT)
            self._commits.end_tail()
            if self._commits.index and (actions := self._schedule.due(self._cursor.step, pb.NO_ACTION)):
                yield from self._snapshot(to_disk=bool(actions & pb.SAVE))
            is_done = self._cursor.step == self._config.steps
            self.phases.fire(Trigger.END_LOOP if is_done else Trigger.BEGIN_STEP)
            self._check()
            if is_done:
                return
            yield from self._step()

    def _step(self):
        """The loop's start is modelled as a step too."""
        next_index = self._commits.index + 1
        is_update = next_index > 1
        self.phases.fire(Trigger.DONE)
        yield self._spend("step", 0.2)
        self._save_local_state(next_index, StepPoint.BEFORE_UPDATE)
        yield from self._vote(next_index)
        state_bytes = 1 if self._config.is_small else CHEAP_COPY_BYTES + 1
        may_lose_steps = self._config.tail in ("has a collective", "is rank-specific")
        self._commits.begin_update(keep_undo=is_update and self._commits.needs_undo(state_bytes, may_lose_steps))
        flaw = self.live.flaw
        self.live.flaw = HALF_WRITTEN
        yield self._spend("update", 0.03)
        self.live.commit_index = next_index
        self.live.flaw = NOT_FINITE if next_index == self.group.bad_update_commit else flaw
        if is_update:
            self.memory.steps.append(self._cursor.step)
        self._move_cursor(next_index)
        tail_counts = is_update and self._config.tail != "changes nothing"
        if not tail_counts:
            self._save_local_state(next_index, StepPoint.AFTER_UPDATE)
        self._commits.commit(tail_counts)
        self._job.checker.note_commit(self)
        if tail_counts:
            yield from self._change_state_in_tail()
        else:
            yield self._spend("tail", 0.01)

    def _change_state_in_tail(self):
        flaw = self.live.flaw
        self.live.flaw = HALF_WRITTEN
        yield self._spend("tail", self._random.choice((0.01, 0.01, 0.6)))
        if self._config.tail == "has a collective":
            yield from self._all_gather(("tail", self._commits.index))
        if self.stop.stopping:
            self._job.seen["tail finished after a stop"] += 1
        self.live.flaw = flaw
        self._save_local_state(self._commits.index, StepPoint.STEP_START)

    def _vote(self, commit_index):
        self.phases.fire(Trigger.VOTE)
        self._enter("vote")
        self._check()
        if self.has_bad_loss:
            self.group.bad_loss_commit = commit_index
        error = None
        try:
            vote = Vote(pb.APPLY_STEP, bad_value=int(self.has_bad_loss))
            votes = yield from self._all_gather(("vote", commit_index), vote)
            check_agreement(votes, self.rank, self._cursor.step)
        except FrameworkError as failure:
            error = failure
        if not self.stop.try_to_pass(commit_index, has_result=error is None):
            if error:
                self._report_error(error)
            while self.stop.resolution is None:
                yield
            passes = self.stop.resolve(commit_index, self._clock.now)
            self._job.checker.note_resolved(self, commit_index, passes)
            if not passes:
                raise Interrupted
        self.group.passed[self.rank] = commit_index

    def _snapshot(self, to_disk):
        snapshots = self.agent.snapshots
        self._check()
        self.phases.fire(Trigger.SAVE)
        self._snapshot_id += 1
        yield self._spend("snapshot", 0.01)
        while not snapshots.is_due(self._snapshot_id):
            self._check()
            yield
        self._check()
        holdings = [snapshots.holdings()]
        if self._config.hosts > 1:
            holdings = yield from self._all_gather(("snapshot", self._snapshot_id), snapshots.holdings())
        keep = snapshot_to_keep(holdings, by_steps=bool(self._config.snapshot_steps))
        while not snapshots.make_room(self._snapshot_id, keep):
            self._check()
            yield
        self._check()
        snapshots.take(self._snapshot_id, self.rank, replace(self.live), to_disk)
        self._schedule.note_snapshot(self._cursor.step, self._commits.index, to_disk)
        self.phases.fire(Trigger.DONE)

    def _move_cursor(self, commit_index):
        self._cursor.step = step_at(commit_index)
        self._cursor.changed_at = commit_index

    def _view_live(self):
        """As in a real worker, a copy is labelled with the commit index that the worker believes it to have."""
        return replace(self.live, commit_index=self._commits.index)

    def _save_local_state(self, commit_index, point):
        self.memory.local_buffers.write(commit_index, point)
        self.agent.snapshots.mirror_soon()

    # Collectives, orders and reports

    def _all_gather(self, name, value=None):
        """Its result reaches the ranks one by one, so a fault can keep it from some of them."""
        group = self.group
        values = group.contribute(name, self.rank, value)
        while not group.is_complete(values):
            if self.stop.aborted or (group.broken and self._notices_deaths):
                yield 0.01 * self._random.random()
                raise FrameworkError(_PEER_CLOSED)
            yield
        yield 0.01 * self._random.random()
        if group.broken and self._random.random() < 0.5:
            raise FrameworkError(_PEER_CLOSED)
        return [values[rank] for rank in sorted(values)]

    def _next_order(self):
        while not self._orders:
            yield
        return self._orders.popleft()

    def _check(self):
        if self.stop.stopping:
            raise Interrupted

    def _send(self, **body):
        self.agent.report(pb.Report(**{"rank": self.rank, "generation": self.memory.generation, **body}))

    def _report_error(self, error):
        if not self.stop.reports_error(error):
            return None
        fault = pb.Fault(step=step_at(self.memory.commit_index))
        fault.MergeFrom(fault_of(type(error), str(error)))
        self._send(fault=fault)
        return fault

    def _report_stage(self, stage):
        if self.stop.reports_stage(stage):
            self._send(stage_done=pb.StageDone(stage=stage))

    def _enter(self, moment):
        self.moment = moment
        self._job.trace(self, moment)
        self._job.faults.note_moment(moment, self)

    def _spend(self, moment, most_seconds):
        self._enter(moment)
        return most_seconds * (0.2 + 0.8 * self._random.random())
