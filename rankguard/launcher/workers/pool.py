"""The ranks of this host: starting and ending their processes, and passing on what they report."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Collection, Coroutine, Iterable

from rankguard.common import torch_versions
from rankguard.faults.kinds import FaultKind
from rankguard.launcher.config.options import Options
from rankguard.launcher.controller.failover_record import FailoverRecorder
from rankguard.launcher.controller.report_batcher import ReportBatcher
from rankguard.launcher.health.gpu_monitor import GpuMonitor
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.system.asyncio_tasks import AgentTasks
from rankguard.launcher.system.oom import OomWatch
from rankguard.launcher.system.processes import ProcessTree
from rankguard.launcher.workers.jax_coordination import JaxCoordination
from rankguard.launcher.workers.local_rank import LocalRank
from rankguard.launcher.workers.memory_kills import MemoryKills
from rankguard.launcher.workers.process import end_processes
from rankguard.launcher.workers.spawner import IdleProcess, Spawner
from rankguard.launcher.workers.stack_probe import probe_ranks
from rankguard.launcher.workers.standby_keeper import StandbyKeeper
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
        coordination: JaxCoordination,
        batcher: ReportBatcher,
        failover_record: FailoverRecorder,
        tasks: AgentTasks,
        process_tree: ProcessTree,
        signalled: Callable[[], bool],
        on_snapshot_report: Callable[[pb.Report], None],
        on_resumed: Callable[[], None],
        on_gpu_failure: Callable[[str], Coroutine[None, None, None]],
    ) -> None:
        self.ranks: dict[int, LocalRank] = {}  # empty until this host has a slot
        self.supervised = options.uses_api
        self.arena_files = ArenaFiles()
        self.next_store_port = 0
        self.gpus = GpuMonitor(options, job_log, process_tree, tasks, self.ranks, self.report, on_gpu_failure)
        self._options = options
        self._job_log = job_log
        self._spawner = spawner
        self._batcher = batcher
        self._failover_record = failover_record
        self._tasks = tasks
        self._signalled = signalled
        self._on_snapshot_report = on_snapshot_report
        self._on_resumed = on_resumed
        self._coordination = coordination
        self._oom = OomWatch()
        self._standby = StandbyKeeper(spawner, job_log, self._oom, tasks)
        MemoryKills(self.ranks, self._standby, process_tree, job_log).guard.start()
        self._secret = b""
        self._last_start = pb.Start(restart_count=-1)
        self._starting = asyncio.Lock()
        self._latest: dict[int, pb.Order] = {}  # the order that each rank's process is to come from

    def take_slot(self, options: Options, fresh: bool) -> None:
        self._options = options
        numbers = options.layout.ranks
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
        self._tend_standby()

    def _tend_standby(self) -> None:
        if self.ranks and all(rank.is_training for rank in self.ranks.values()):
            pids = [rank.child.pid for rank in self.ranks.values() if rank.child]
            self._standby.start_if_missing(self._options, self._shared_assignment, pids)
        self._standby.check_memory()

    def _shared_assignment(self) -> pb.Assignment:
        """What is the same for all ranks of this host."""
        options = self._options
        return pb.Assignment(
            address=options.rendezvous.address,
            peer_secret=self._secret,
            runs_in_our_python=bool(options.task.python_arguments),
            dry_run=options.layout.is_dry_run,
            schedule=options.protection.schedule,
            stop_signals=options.shutdown.stop_signals,
            log_folder=os.fsencode(self._job_log.folder if self._job_log.keeps_logs else ""),
        )

    def health(self) -> pb.HealthBatch:
        healths = [rank.health() for rank in self.ranks.values()]
        return pb.HealthBatch(ranks=healths, store_port=self.next_store_port)

    def send_health(self) -> None:
        self._batcher.flush(with_health=True)

    # Orders

    def forward(self, order: pb.Order) -> None:
        for rank in self.named_in(order):
            rank.send(order)

    def stop(self, order: pb.Order, working: Collection[int]) -> None:
        answers: list[pb.Report] = []
        for number, rank in self.ranks.items():
            rank.note_recovery()
            if number in working:
                rank.send(order)
            else:
                answers += self._failover_record.answer_to_stop(number, rank.page.passed)
        self._batcher.report_together(answers)

    def start(self, order: pb.Order, secret: bytes, prepared: asyncio.Event) -> None:
        self._latest |= {rank.number: order for rank in self.named_in(order)}
        self._secret = secret
        self._tasks.start(self._restart(order, prepared))

    def cancel_starts(self, order: pb.Order) -> None:
        self._latest |= {rank.number: order for rank in self.named_in(order)}

    async def _restart(self, order: pb.Order, prepared: asyncio.Event) -> None:
        """No new process starts until the old ones are gone: it might connect to their store."""
        ranks = self.named_in(order)
        last = self._last_start
        self._last_start = order.start
        restarts_job = last.restart_count != order.start.restart_count
        old = [process for rank in ranks if (process := rank.dismiss())]
        async with self._starting:
            await end_processes(old, lambda: self._options.shutdown.grace(GRACE_SECONDS) if restarts_job else 0.0)
            if restarts_job and last.restart_count >= 0:
                self._standby.dismiss_if_ahead()
                await self._spawner.kill_strays()
            if order.start.kill_only:
                return
            await prepared.wait()
            await self.gpus.check()
            self._job_log.show_workers = True
            if not order.start.rejoins:  # all ranks run the script's start together
                self._standby.dismiss_if_ahead()
            idle_processes = [await self._take_process(rank) for rank in ranks]
            # All get their ranks at once, so that none fails before all are there.
            for rank, idle in zip(ranks, idle_processes, strict=True):
                if self._latest[rank.number] is not order:
                    idle.link.close()  # it exits
                    continue
                assignment = self._shared_assignment()
                assignment.generation = order.generation
                rank.start(idle, assignment, order.start)
                self._tasks.start(rank.watch_exit(self._signalled))
                self.gpus.note_started(rank.number)
            if restarts_job and ranks:
                self._warn_of_untested_torch(ranks[0])

    def _warn_of_untested_torch(self, rank: LocalRank) -> None:
        """With the API, the workers do. The controller shows one warning for all hosts."""
        scan = self._options.scan
        imports_torch = self._options.task.python_arguments and scan.needs_framework and "torch" in scan.frameworks
        if imports_torch and not self.supervised and (text := torch_versions.warning(torch_versions.installed())):
            self._pass_on(pb.Report(rank=rank.number, warning=pb.WorkerWarning(text=text)))

    async def _take_process(self, rank: LocalRank) -> IdleProcess:
        memory_nodes = self._options.bindings.of(self._options.layout.local_rank(rank.number))[1]
        return self._standby.take(memory_nodes) or await self._spawner.make()

    async def _preload(self, modules: Iterable[str]) -> None:
        await self._spawner.preload(modules)
        self._tend_standby()

    async def probe(self, probe: pb.Probe) -> pb.AgentMessage:
        children = {number: rank.child for number, rank in self.ranks.items() if rank.child}
        leaders = {number: child.pid for number, child in children.items()}
        answer_at = time.monotonic() + probe.answer_after
        try:
            seen = await asyncio.to_thread(probe_ranks, leaders, self._last_start.store.port, probe.all_stacks)
        except Exception as error:  # a host that is short of threads or descriptors may still train
            seen = []
            self._job_log.warn(f"cannot look at the ranks: {error}", once=True)
        if probe.answer_after:
            await asyncio.sleep(answer_at - time.monotonic())
            self.send_health()
        current = [result for result in seen if self.ranks[result.rank].child is children[result.rank]]
        for result in current:
            if fault := self.ranks[result.rank].failing():
                result.failing.CopyFrom(fault)
        return pb.AgentMessage(probe_results=pb.ProbeResults(ranks=current))

    async def end(self, grace: Callable[[], float], number: int = signal.SIGTERM) -> None:
        self.cancel_starts(pb.Order())
        self._standby.dismiss()
        await end_processes([process for rank in self.ranks.values() if (process := rank.dismiss())], grace, number)

    async def kill(self) -> None:
        await self.end(lambda: 0.0)

    # Reports

    def report(self, report: pb.Report) -> None:
        if report.fault.kind == FaultKind.DEVICE:
            self._tasks.start(self.gpus.check())
        match report.WhichOneof("body"):
            case "imported":
                self._tasks.start(self._preload(report.imported.names))
            case "cold_start":
                self._spawner.stop_forking(report.cold_start.text)
                self._standby.dismiss()
            case "coordinate":
                self._tasks.start(self._coordinate(report))
            case "snapshot_request" | "snapshot_done" | "state_bytes" | "handed_over":
                self._on_snapshot_report(report)
            case "fault" if "DataLoader worker (pid" in report.fault.message:
                self.send_health()
                asyncio.get_running_loop().call_later(_LOADER_SECONDS, self._pass_on, report)
            case "exited" if report.exited.code:
                self._report_failure(report)
            case "ready":
                self.supervised = True
                self._pass_on(report)
            case _:
                self._pass_on(report)

    async def _coordinate(self, report: pb.Report) -> None:
        answer = await self._coordination.answer(report.coordinate, self._options.rendezvous.address)
        self.ranks[report.rank].send(pb.Order(generation=report.generation, coordinator=answer))

    def _pass_on(self, report: pb.Report) -> None:
        if report.stage_done.stage == pb.RESUME:
            self._on_resumed()
        self._failover_record.note_report(report)
        self._batcher.report(report)

    def _report_failure(self, report: pb.Report) -> None:
        if self._job_log.show_workers and not (self.supervised or self._signalled()):
            alike = [number for number, rank in self.ranks.items() if rank.is_failing_like(report.exited)]
            report.exited.ranks_with_same_error.extend(alike)
            self._job_log.show_workers = False  # a verdict or a restart follows, and the other errors are secondary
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
