"""A host of a large job, whose ranks answer at once. Its batcher, failover record and placement are the product's own.

The tests count what it costs the core, and benchmarks/scale.py connects it to the real server.
"""

from collections import Counter

from rankguard.common.modes import MODES
from rankguard.launcher.controller.failover_record import FailoverRecorder
from rankguard.launcher.controller.placement import HostPlacement, ranks_on
from rankguard.launcher.controller.report_batcher import ReportBatcher
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import PROTOCOL

HOST_TIMEOUT = 2.5
COMMIT_INDEX = 5  # of the ranks' state, once they have trained
SNAPSHOT_COMMIT = 3
_DIGESTS = {"model": 1, "optimizer": 2}


def job_spec(hosts, size, spares=0):
    return pb.JobSpec(
        world_size=hosts * size,
        modes=MODES,
        uses_api=True,
        host_seconds=HOST_TIMEOUT,
        spares=spares,
        arrival_seconds=60,
    )


class LargeHost:
    def __init__(self, node, size, spec, sharded=False):
        """In a `sharded` job, each rank has a part of its own."""
        self.name = f"20270101T000000_{node:08x}"
        self.placement = HostPlacement()
        self.placement.agent = self.name
        self.ranks = range(0)
        self.step = 0
        self.last = {}  # the last order of each kind, or notice of each event
        self.counts = Counter()  # of those
        self._node = node
        self._size = size
        self._spec = spec
        self._sharded = sharded
        self._record = FailoverRecorder()
        self._batcher = ReportBatcher(self._health)
        self._send = None
        self._generation = 0
        self._commit_index = 0
        self._heartbeat = 0
        self._steps_reported = 0

    def connect(self, send):
        hello = pb.Hello(
            protocol=PROTOCOL,
            agent=self.name,
            host=f"host{self._node:05}",
            address=f"10.0.{self._node // 256}.{self._node % 256}",
            node=self._node,
            size=self._size,
            job=self._spec,
            failover_record=self._record.for_hello(),
        )
        self._send = send
        self._batcher.connect(send)
        for message in (pb.AgentMessage(hello=hello), pb.AgentMessage(health=self._health()), self._record.greeting()):
            send(message)

    def send_heartbeat(self):
        self._batcher.flush(with_health=True)

    def kill(self, rank):
        fault = pb.Fault(kind="exit", message="was killed by SIGKILL")
        self._report([rank], exited=pb.Exited(code=-9, passed=self._commit_index, fault=fault))

    def resume(self):
        """All ranks of the job have come to their barrier."""
        self._commit_index = COMMIT_INDEX
        self._report(self.ranks, stage_done=pb.StageDone(stage=pb.RESUME))

    def obey(self, order):
        body = order.WhichOneof("body")
        self.last[order.notice.event or body] = order
        self.counts[order.notice.event or body] += 1
        if body is None:
            return
        working = list(filter(self._record.is_working, self.ranks)) if body == "stop" else []
        self._record.note_order(order)
        self._batcher.note_order(order, self.ranks, working)
        self._generation = max(self._generation, order.generation)
        if body in ("membership", "membership_change"):
            self.placement.update(self._record.membership)
            if self.placement.index is not None and not self.ranks:
                self.ranks = ranks_on(self.placement.slot)
                self._commit_index = 0 if self.placement.membership.fresh else COMMIT_INDEX  # from the buddy
                self._record.note_assigned(self.ranks)
        elif self.ranks:
            self._obey_with_ranks(body, order, working)

    def _obey_with_ranks(self, body, order, working):
        match body:
            case "start":
                self._report(order.ranks, started=pb.Started(pid=1, passed=self._commit_index))
                self._report_ready(order.ranks, has_copy=False)
            case "stop":
                idle = [rank for rank in self.ranks if rank not in working]
                answers = [report for rank in idle for report in self._record.answer_to_stop(rank, self._commit_index)]
                self._batcher.report_together(answers)
                self._report(working, halted=pb.Halted(passed=self._commit_index))
                self._report(working, stage_done=pb.StageDone(stage=pb.STOP))
                self._report_ready(working, has_copy=True)
            case "form":
                self._report(self.ranks, stage_done=pb.StageDone(stage=pb.REBUILD_GROUP))
                self._report(self.ranks, stage_done=pb.StageDone(stage=pb.REPAIR))
            case "probe":
                self._send(pb.AgentMessage(probe_results=pb.ProbeResults()))
            case "list_saved":
                self._send(pb.AgentMessage(saved_list=self._saved_list(order.list_saved)))
            case "report_from_memory":
                for rank in order.ranks:
                    ready = self._ready(rank, has_copy=False)
                    ready.report_from_memory = True
                    self._send(pb.AgentMessage(report=pb.Report(rank=rank, generation=order.generation, ready=ready)))
            case "persist":
                written = pb.WrittenCheckpoint(commit_index=order.persist.saved.snapshot.commit_index)
                self._send(pb.AgentMessage(persisted=pb.Persisted(written=written)))

    def _saved_list(self, question):
        commit_index = question.final_snapshot.commit_index or SNAPSHOT_COMMIT
        held = pb.HeldSnapshot(
            id=commit_index,
            commit_index=commit_index,
            rank_files=self._spec.world_size,
            sizes=dict.fromkeys([*self.ranks, *ranks_on(self.placement.replicated_host)], 1 << 30),
        )
        return pb.SavedList(serial=question.serial, snapshots=[held] if self._commit_index else [])

    def _report_ready(self, ranks, has_copy):
        for rank in ranks:
            self._report([rank], ready=self._ready(rank, has_copy))

    def _ready(self, rank, has_copy):
        ready = pb.Ready(pristine=not has_copy, peer_port=40_000 + rank % self._size, store_port=50_000)
        if commit_index := self._commit_index:
            parts = [0, 1 + rank] if self._sharded else [0]
            ready.own_commits.append(commit_index)
            ready.needs[commit_index].parts.extend(parts)
            if has_copy:
                summaries = [pb.PartSummary(name=name, digests=_DIGESTS, arrays=_DIGESTS) for name in parts]
                ready.copies.add(commit_index=commit_index, step=self.step, effect=1, parts=summaries)
        return ready

    def _report(self, ranks, **body):
        for rank in ranks:
            report = pb.Report(rank=rank, generation=self._generation, **body)
            self._record.note_report(report)
            self._batcher.report(report)

    def _health(self):
        self._heartbeat += 1
        first = pb.Health(
            generation=self._generation,
            heartbeat=self._heartbeat,
            commit_index=self._commit_index and self.step + 1,
            step=self.step,
            warm_steps=self.step,
            phase=pb.STEP,
            steps=[pb.StepReport(step=step, seconds=1.0) for step in range(self._steps_reported, self.step)],
        )
        self._steps_reported = self.step
        batch = pb.HealthBatch(ranks=[first] * len(self.ranks))
        for health, rank in zip(batch.ranks, self.ranks, strict=True):
            health.rank = rank
        return batch
