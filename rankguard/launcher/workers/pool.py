"""The ranks of this host: starting and ending their processes, and passing on what they report."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Sequence

from rankguard.faults.kinds import FaultKind
from rankguard.launcher.config.options import Options
from rankguard.launcher.controller.client import ControllerClient
from rankguard.launcher.controller.failover_record import FailoverRecorder
from rankguard.launcher.health.gpu_monitor import GpuMonitor
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.system.oom import OomWatch
from rankguard.launcher.system.processes import ProcessTree
from rankguard.launcher.system.tasks import Tasks
from rankguard.launcher.workers.jax_coordination import Coordination
from rankguard.launcher.workers.local_rank import LocalRank
from rankguard.launcher.workers.process import end_processes
from rankguard.launcher.workers.spawner import Spawner
from rankguard.launcher.workers.stack_probe import look_at
from rankguard.proto import control_pb2 as pb
from rankguard.state.memory.files import ArenaFiles

_LOADER_SECONDS = 0.2  # a loader's worker may die of a scheduler's signal before we hear that signal
GRACE_SECONDS = 1.0


class WorkerPool:
    def __init__(
        self,
        options: Options,
        job_log: JobLog,
        spawner: Spawner,
        coordination: Coordination,
        controller_client: ControllerClient,
        failover_record: FailoverRecorder,
        tasks: Tasks,
        process_tree: ProcessTree,
        signalled: Callable[[], bool],
        for_snapshot_manager: Callable[[pb.Report], None],
        drop_out: Callable[[str], Coroutine[None, None, None]],
    ) -> None:
        self.ranks: dict[int, LocalRank] = {}  # empty until this host has a slot
        self.supervised = options.uses_api
        self.arena_files = ArenaFiles()
        self.next_store_port = 0
        self.gpus = GpuMonitor(options, job_log, process_tree, tasks, self.ranks, self.report, drop_out)
        self._options, self._job_log, self._spawner = options, job_log, spawner
        self._controller_client, self._failover_record, self._tasks = controller_client, failover_record, tasks
        self._signalled, self._for_snapshot_manager = signalled, for_snapshot_manager
        self._coordination, self._oom = coordination, OomWatch()
        self._start = pb.Start(restart_count=-1)  # the last
        self._starting = asyncio.Lock()
        self._latest: dict[int, pb.Order] = {}  # the order that each rank's process is to come from

    def take_slot(self, options: Options, fresh: bool) -> None:
        self._options, numbers = options, options.layout.ranks
        self._job_log.open_rank_logs(options.log_stem, numbers)
        self._failover_record.note_assigned(numbers)
        for number in numbers:
            self.ranks[number] = LocalRank(number, options, self._job_log, self._oom, self.arena_files, self.report)
            if not fresh:  # they were meant for the host that had the rank
                self.ranks[number].injections.clear()

    def named_in(self, order: pb.Order) -> list[LocalRank]:
        return [self.ranks[number] for number in order.ranks or self.ranks if number in self.ranks]

    @property
    def commit_indices(self) -> list[int]:
        return [rank.page.commit_index for rank in self.ranks.values()]

    def tick(self) -> None:
        self.send_health()
        self._oom.sample()
        for rank in self.ranks.values():
            rank.tick()

    def health(self) -> pb.AgentMessage:
        healths = [rank.health() for rank in self.ranks.values()]
        return pb.AgentMessage(health=pb.HealthBatch(ranks=healths, store_port=self.next_store_port))

    def send_health(self) -> None:
        if self._controller_client.is_open:  # else the steps wait in the pages
            self._controller_client.send(self.health())

    # Orders

    def stop(self, order: pb.Order, working: Sequence[int]) -> None:
        for number, rank in self.ranks.items():
            if number in working:
                rank.send(order)
            else:
                for report in self._failover_record.answer_to_stop(number, rank.page.passed):
                    self._controller_client.send(pb.AgentMessage(report=report))

    def start(self, order: pb.Order, secret: bytes, prepared: asyncio.Event) -> None:
        self._latest |= {rank.number: order for rank in self.named_in(order)}
        self._tasks.start(self._restart(order, secret, prepared))

    def call_off_starts(self, order: pb.Order) -> None:
        self._latest |= {rank.number: order for rank in self.named_in(order)}

    async def _restart(self, order: pb.Order, secret: bytes, prepared: asyncio.Event) -> None:
        """No new process starts until the old ones are gone: it might connect to their store."""
        ranks, last, self._start = self.named_in(order), self._start, order.start
        whole = last.restart_count != order.start.restart_count
        old = [process for rank in ranks if (process := rank.dismiss())]
        async with self._starting:
            await end_processes(old, lambda: self._options.grace(GRACE_SECONDS) if whole else 0.0)
            if whole and last.restart_count >= 0:
                await self._spawner.kill_strays()
            if order.start.hold:
                return
            await prepared.wait()
            await self.gpus.check()
            self._job_log.show_workers = True
            idle_processes = [await self._spawner.take() for _ in ranks]
            for rank, idle in zip(
                ranks, idle_processes, strict=True
            ):  # all at once, so that none fails before all are there
                if self._latest[rank.number] is not order:
                    idle.link.close()  # it exits
                    continue
                address = self._options.rendezvous.address
                assignment = pb.Assignment(generation=order.generation, address=address, peer_secret=secret)
                rank.slot(idle, assignment, order.start)
                self._tasks.start(rank.follow(self._signalled))
                self.gpus.note_started(rank.number)

    async def probe(self, probe: pb.Probe) -> pb.AgentMessage:
        children = {number: rank.child for number, rank in self.ranks.items() if rank.child}
        leaders = {number: child.pid for number, child in children.items()}
        try:
            seen = await asyncio.to_thread(look_at, leaders, self._start.store.port, probe.all_stacks)
        except Exception as error:  # a host that is short of threads or descriptors may still train
            seen = []
            self._job_log.warn(f"cannot look at the ranks: {error}", once=True)
        current = [
            probe_result for probe_result in seen if self.ranks[probe_result.rank].child is children[probe_result.rank]
        ]
        for probe_result in current:
            if fault := self.ranks[probe_result.rank].failing():
                probe_result.failing.CopyFrom(fault)
        return pb.AgentMessage(probe_results=pb.ProbeResults(ranks=current))

    async def end(self, grace: Callable[[], float], number: int = signal.SIGTERM) -> None:
        self.call_off_starts(pb.Order())
        await end_processes([process for rank in self.ranks.values() if (process := rank.dismiss())], grace, number)

    # Reports

    def report(self, report: pb.Report) -> None:
        if report.fault.kind == FaultKind.DEVICE:
            self._tasks.start(self.gpus.check())
        match report.WhichOneof("body"):
            case "imported":
                return self._tasks.start(self._spawner.learn(report.imported.names))
            case "cold_start":
                return self._spawner.go_cold(report.cold_start.text)
            case "coordinate":
                return self._tasks.start(self._coordinate(report))
            case "snapshot_request" | "snapshot_done" | "handed_over":
                return self._for_snapshot_manager(report)
            case "fault" if "DataLoader worker (pid" in report.fault.message:
                self.send_health()
                asyncio.get_running_loop().call_later(_LOADER_SECONDS, self._pass_on, report)
                return None
            case "exited" if report.exited.code:
                return self._report_failure(report)
            case "ready":
                self.supervised = True
                self.send_health()
            case "fault" | "exited" | "finished" | "paused":
                self.send_health()  # the controller judges these by how far the job had come
        return self._pass_on(report)

    async def _coordinate(self, report: pb.Report) -> None:
        answer = await self._coordination.answer(report.coordinate, self._options.rendezvous.address)
        self.ranks[report.rank].send(pb.Order(generation=report.generation, coordinator=answer))

    def _pass_on(self, report: pb.Report) -> None:
        self._failover_record.note_report(report)
        self._controller_client.send(pb.AgentMessage(report=report))

    def _report_failure(self, report: pb.Report) -> None:
        self.send_health()
        if self._job_log.show_workers and not (self.supervised or self._signalled()):
            report.exited.ranks_with_same_error.extend(
                n for n, rank in self.ranks.items() if rank.is_failing_like(report.exited)
            )
            self._job_log.show_workers = False  # a verdict or a restart follows, and the rest is echoes
        if not self.supervised:
            self._report_earlier_records(self.ranks[report.rank], report.exited.code)
        self._pass_on(report)

    def _report_earlier_records(self, dead: LocalRank, code: int) -> None:
        """The first rank to raise need not be the first to exit."""
        own = dead.record()
        records = [(record, rank.number) for rank in self.ranks.values() if rank.child and (record := rank.record())]
        for record, number in sorted(records, key=lambda pair: pair[0].written):
            if (record.written < own.written if own else code > 0) and not record.fault.secondary:
                self._pass_on(pb.Report(rank=number, fault=record.fault))
