"""A host's agent, after launcher/agent.py, crew.py and control/. Its recollection and lineup are the real ones."""

from simulation.line import Line
from simulation.state import Memory, step_at
from simulation.vault import Vault
from simulation.worker import Worker

from rankguard.faults.exits import from_exit
from rankguard.launcher.controller.failover_record import FailoverRecorder
from rankguard.launcher.controller.placement import HostPlacement, ranks_on
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import PROTOCOL

_HEALTH_SECONDS = 0.5
_FINISHED_SECONDS = 10.0
_AFTER_HEALTH = ("ready", "fault", "exited", "finished")


class Agent:
    def __init__(self, job, name):
        self.name, self.alive, self.prepared = name, True, False
        self.line, self.apart_until = None, 0.0
        self.memory, self.workers = {}, {}  # by rank
        self.placement, self._failover_record = HostPlacement(), FailoverRecorder()
        self.placement.agent = name
        self.vault = Vault(job, self)
        self._job, self._clock = job, job.clock
        self._latest = {}  # the order that each rank's process is to come from
        self._controller_state_at = self._busy_at = job.clock.now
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
        self.vault.close()
        while self.workers:
            self.workers.popitem()[1].die(quietly)
        if self.line:
            self.line.vanish() if quietly else self.line.reset()

    def send(self, **body):
        if self.line:
            self.line.up.send(pb.AgentMessage(**body))

    # Keeping in touch

    def _tick(self):
        if not self.alive:
            return
        now, controller = self._clock.now, self._job.controller
        if self.line:
            self._send_health()
        elif controller.alive and self.apart_until <= now:
            self._call(controller)
        elif (commit_indices := [memory.commit_index for memory in self.memory.values()]) != self._commit_indices:
            self._commit_indices, self._busy_at = commit_indices, now
        elif now - self._busy_at > (_FINISHED_SECONDS if self._has_finished() else self._job.setup.arrival_seconds):
            self.end("gives up waiting for a controller")
        self._clock.after(_HEALTH_SECONDS, self._tick)

    def _has_finished(self):
        codes = [report.exited.code for report in self._failover_record.reports() if report.HasField("exited")]
        return self.memory and codes == [0] * len(self.memory)

    def _call(self, controller):
        self.line, setup = Line(self._job, self, controller), self._job.setup
        known = self._failover_record.for_hello()
        known.controller_state_age_seconds = self._clock.now - self._controller_state_at
        hello = pb.Hello(protocol=PROTOCOL, agent=self.name, host=self.name, address=self.name, size=setup.host_size)
        hello.MergeFrom(pb.Hello(job=setup.spec, failover_record=known))
        self.send(hello=hello)
        self._send_health()
        for report in self._failover_record.reports():
            self._job.seen["report sent again"] += 1
            self.send(report=report)

    def _send_health(self):
        if not self.line:
            return
        message = pb.AgentMessage()
        for rank, page in self.memory.items():
            page.heartbeat += rank in self.workers
            health = message.health.ranks.add(
                rank=rank, generation=page.generation, commit_index=page.commit_index, heartbeat=page.heartbeat
            )
            health.step, health.phase = step_at(page.commit_index), page.phase
            while page.steps:
                health.steps.add(step=page.steps.pop(0))
        self.line.up.send(message)

    # Orders

    def receive(self, line, order):
        """None is the end of the stream."""
        if not self.alive or line is not self.line:
            return
        if order is None:
            self.line, self._busy_at = None, self._clock.now
            return
        body = order.WhichOneof("body")
        working = list(filter(self._failover_record.is_working, self.memory)) if body == "stop" else []
        self._failover_record.note_order(order)
        if body == "membership":
            self._note_membership(order.membership)
        elif body == "controller_state":
            self._controller_state_at = self._clock.now
        elif body == "notice":
            self._job.referee.note_heard(self, order.notice)
        elif body == "end" or order.refusal.exit_code:
            self.end("exits as ordered")
        elif body != "refusal" and self.placement.index is not None:
            self._obey_with_ranks(body, order, working)

    def _obey_with_ranks(self, body, order, working):
        named = [rank for rank in order.ranks or self.memory if rank in self.memory]
        if body in ("start", "report_from_memory"):
            self._latest |= dict.fromkeys(named, order)
            self._dismiss(named)
            self._clock.after(0.05 * self._job.random.random(), getattr(self, f"_{body}"), order, named, self.line)
        elif body == "stop":
            self._pass_down(order, working)
            for rank in (rank for rank in self.memory if rank not in working):
                for report in self._failover_record.answer_to_stop(rank, self.memory[rank].passed):
                    self.send(report=report)
        elif body == "probe":
            self.send(probe_results=pb.ProbeResults(ranks=[pb.ProbeResult(rank=rank) for rank in self.workers]))
        elif body == "list_saved":
            self.vault.answer(self.vault.list_saved(order), self.line)
        elif body == "persist":
            self.vault.answer(self.vault.persist(order.persist), self.line)
        elif body == "retire":
            self._job.seen["retired host"] += 1
            self.vault.mirror()
            self.end("is retired")
        elif body == "form":
            own = pb.Order.FromString(order.SerializeToString())  # other hosts fill in other steps
            self.vault.complete_form(own)
            self._pass_down(own, named)
        else:
            self._pass_down(order, named)

    def _note_membership(self, membership):
        self.placement.update(membership)
        if self.placement.index is not None and not self.memory:
            self.memory = {rank: Memory() for rank in ranks_on(self.placement.slot)}
            self._failover_record.note_assigned(self.memory)
            self._clock.after(0.1 * self._job.random.random(), self._prepare, membership.fresh)
        elif self.memory:
            self.vault.mirror_soon()

    def _prepare(self, fresh):
        if self.alive:
            self.vault.open(fresh)
            self.prepared = True

    def _pass_down(self, order, ranks):
        for rank in ranks:
            if rank in self.workers:
                self.workers[rank].inbox.send(order)

    def _dismiss(self, ranks):
        if doomed := [self.workers[rank] for rank in ranks if rank in self.workers]:
            self._job.referee.note_dismissed(doomed)
        for worker in doomed:
            self.workers.pop(worker.rank).die()

    def _start(self, order, ranks, line):
        if self.alive and not self.prepared:
            self._clock.after(0.05, self._start, order, ranks, line)
            return
        for rank in ranks:
            if self.alive and self._latest[rank] is order:
                self.memory[rank].generation, self.memory[rank].phase = order.generation, pb.SETUP
                self.report(pb.Report(rank=rank, started=pb.Started(passed=self.memory[rank].passed)))
                self.workers[rank] = Worker(self._job, self, rank)

    def _report_from_memory(self, order, ranks, line):
        for rank in order.ranks if self.alive else ():
            if rank in ranks or self.name in order.agents:
                halted = pb.Halted(passed=self.memory[rank].passed if rank in ranks else 0)
                for body in ({"halted": halted}, {"ready": self.vault.left_by(rank)}):
                    line.up.send(pb.AgentMessage(report=pb.Report(rank=rank, generation=order.generation, **body)))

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
        if report.WhichOneof("body") in _AFTER_HEALTH:
            self._send_health()
        self._failover_record.note_report(report)
        self.send(report=report)
