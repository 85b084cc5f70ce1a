"""A host's agent, modelled on launcher/agent/. Its failover record, placement and batcher are the product's own."""

import itertools

from simulation.model.network import SimStream
from simulation.model.snapshots import SimSnapshots
from simulation.model.state import RankMemory, SimLocalBuffers, step_at
from simulation.model.worker import SimWorker

from rankguard.faults.exits import from_exit
from rankguard.launcher.controller.failover_record import FailoverRecorder
from rankguard.launcher.controller.placement import HostPlacement, ranks_on
from rankguard.launcher.controller.report_batcher import ReportBatcher
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import PROTOCOL

_HEALTH_SECONDS = 0.5
_FINISHED_SECONDS = 10.0


class SimAgent:
    def __init__(self, job, name):
        self.name = name
        self.alive = True
        self.prepared = False  # it has loaded its saved state
        self.stream = None
        self.partitioned_until = 0.0
        self.memory = {}  # by rank
        self.workers = {}  # by rank
        self.placement = HostPlacement()
        self.placement.agent = name
        self.snapshots = SimSnapshots(job, self)
        self._failover_record = FailoverRecorder()
        self._batcher = ReportBatcher(self._health)
        self._job = job
        self._clock = job.clock
        self._latest = {}  # the order that each rank's process is to come from
        self._controller_state_at = job.clock.now
        self._busy_at = job.clock.now
        self._commit_indices = []
        self._tick()

    def copies_of(self, rank):
        if not (self.alive and self.memory):
            return []
        return self.workers[rank].copies() if rank in self.workers else self.memory[rank].handover

    def end(self, why, quietly=False):
        """`quietly` is a loss of power: no socket is closed."""
        if not self.alive:
            return
        self._job.trace(self.name, why)
        self.alive = False
        self.snapshots.close()
        while self.workers:
            self.workers.popitem()[1].die(quietly)
        if self.stream and quietly:
            self.stream.vanish()
        elif self.stream:
            self.stream.reset()

    def send(self, **body):
        if self.stream:
            self.stream.up.send(pb.AgentMessage(**body))

    # The connection to the controller

    def _tick(self):
        if not self.alive:
            return
        now = self._clock.now
        controller = self._job.controller
        if self.stream:
            self._batcher.flush(with_health=True)
        elif controller.alive and self.partitioned_until <= now:
            self._connect(controller)
        elif (commit_indices := [memory.commit_index for memory in self.memory.values()]) != self._commit_indices:
            self._commit_indices = commit_indices
            self._busy_at = now
        elif now - self._busy_at > (_FINISHED_SECONDS if self._has_finished() else self._job.config.arrival_seconds):
            self.end("gives up waiting for a controller")
        self._clock.after(_HEALTH_SECONDS, self._tick)

    def _has_finished(self):
        codes = [report.exited.code for report in self._failover_record.reports() if report.HasField("exited")]
        return self.memory and codes == [0] * len(self.memory)

    def _connect(self, controller):
        self.stream = SimStream(self._job, self, controller)
        config = self._job.config
        known = self._failover_record.for_hello()
        known.controller_state_age_seconds = self._clock.now - self._controller_state_at
        hello = pb.Hello(protocol=PROTOCOL, agent=self.name, host=self.name, address=self.name, size=config.host_size)
        hello.MergeFrom(pb.Hello(job=config.spec, failover_record=known))
        self.send(hello=hello)
        self.send(health=self._health())
        self._job.seen["report sent again"] += len(self._failover_record.reports())
        self.stream.up.send(self._failover_record.greeting())
        self._batcher.connect(self.stream.up.send)

    def _health(self):
        batch = pb.HealthBatch()
        for rank, page in self.memory.items():
            if rank in self.workers:
                page.heartbeat += 1
            health = batch.ranks.add(
                rank=rank, generation=page.generation, commit_index=page.commit_index, heartbeat=page.heartbeat
            )
            health.step = step_at(page.commit_index)
            health.phase = page.phase
            while page.steps:
                health.steps.add(step=page.steps.pop(0))
        return batch

    # Orders

    def receive(self, stream, order):
        """None is the end of the stream."""
        if not self.alive or stream is not self.stream:
            return
        if order is None:
            self.stream = None
            self._batcher.connect(None)
            self._busy_at = self._clock.now
            return
        body = order.WhichOneof("body")
        working = list(filter(self._failover_record.is_working, self.memory)) if body == "stop" else []
        self._failover_record.note_order(order)
        self._batcher.note_order(order, self.memory, working)
        if body in ("membership", "membership_change"):
            self._note_membership(self._failover_record.membership)
        elif body == "controller_state":
            self._controller_state_at = self._clock.now
        elif body == "notice":
            self._job.checker.note_heard(self, order.notice)
        elif body == "end" or order.refusal.exit_code:
            self.end("exits as ordered")
        elif body != "refusal" and self.placement.index is not None:
            self._obey_with_ranks(body, order, working)

    def _obey_with_ranks(self, body, order, working):
        named = [rank for rank in order.ranks or self.memory if rank in self.memory]
        if body in ("start", "report_from_memory"):
            self._latest |= dict.fromkeys(named, order)
            self._end_workers(named)
            self._clock.after(0.05 * self._job.random.random(), getattr(self, f"_{body}"), order, named, self.stream)
        elif body == "stop":
            self._forward(order, working)
            idle = [(rank, memory.passed) for rank, memory in self.memory.items() if rank not in working]
            answers = (self._failover_record.answer_to_stop(rank, passed) for rank, passed in idle)
            self._batcher.report_together(itertools.chain.from_iterable(answers))
        elif body == "probe":
            self._batcher.flush()
            self.send(probe_results=pb.ProbeResults(ranks=[pb.ProbeResult(rank=rank) for rank in self.workers]))
        elif body == "list_saved":
            self.snapshots.answer(self.snapshots.list_saved(order), self.stream)
        elif body == "persist":
            self.snapshots.answer(self.snapshots.persist(order.persist), self.stream)
        elif body == "retire":
            self._job.seen["retired host"] += 1
            self.snapshots.mirror()
            self.end("is retired")
        elif body == "form":
            own = pb.Order.FromString(order.SerializeToString())  # other hosts fill in other steps
            self.snapshots.complete_form(own)
            self._forward(own, named)
        else:
            self._forward(order, named)

    def _note_membership(self, membership):
        self.placement.update(membership)
        if self.placement.index is not None and not self.memory:
            self.memory = {
                rank: RankMemory(SimLocalBuffers(self._job.config.part_of(rank)))
                for rank in ranks_on(self.placement.slot)
            }
            self._failover_record.note_assigned(self.memory)
            self._clock.after(0.1 * self._job.random.random(), self._prepare, membership.fresh)
        elif self.memory:
            self.snapshots.mirror_soon()

    def _prepare(self, fresh):
        if self.alive:
            self.snapshots.open(fresh)
            self.prepared = True

    def _forward(self, order, ranks):
        for rank in ranks:
            if rank in self.workers:
                self.workers[rank].inbox.send(order)

    def _end_workers(self, ranks):
        if workers := [self.workers[rank] for rank in ranks if rank in self.workers]:
            self._job.checker.note_ended_by_order(workers)
        for worker in workers:
            self.workers.pop(worker.rank).die()

    def _start(self, order, ranks, stream):
        if self.alive and not self.prepared:
            self._clock.after(0.05, self._start, order, ranks, stream)
            return
        for rank in ranks:
            if self.alive and self._latest[rank] is order:
                self.memory[rank].generation = order.generation
                self.memory[rank].phase = pb.SETUP
                self.report(pb.Report(rank=rank, started=pb.Started(passed=self.memory[rank].passed)))
                self.workers[rank] = SimWorker(self._job, self, rank)

    def _report_from_memory(self, order, ranks, stream):
        if self.alive:
            self._batcher.flush()
        for rank in order.ranks if self.alive else ():
            if rank in ranks or self.name in order.agents:
                halted = pb.Halted(passed=self.memory[rank].passed if rank in ranks else 0)
                for body in ({"halted": halted}, {"ready": self.snapshots.ready_from_memory(rank)}):
                    stream.up.send(pb.AgentMessage(report=pb.Report(rank=rank, generation=order.generation, **body)))

    # Reports

    def note_exit(self, worker, code):
        self.workers.pop(worker.rank).die()
        self._clock.after(0.01 * self._job.random.random(), self._report_exit, worker, code, self._latest[worker.rank])

    def _report_exit(self, worker, code, start):
        if self.alive and self._latest[worker.rank] is start:
            exited = pb.Exited(code=code, passed=worker.memory.passed, fault=from_exit(code, []))
            exited.fault.step = step_at(worker.memory.commit_index)
            self.report(pb.Report(rank=worker.rank, exited=exited))

    def report(self, report):
        self._failover_record.note_report(report)
        self._batcher.report(report)
