"""The agent of one host: carries out the controller's orders, and tells it what the local ranks do."""

import asyncio
import os
import select
import signal
import socket
import traceback
from collections.abc import Callable, Coroutine, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from rankguard.errors import UsageError
from rankguard.faults.classify import signal_name
from rankguard.faults.wording import count, rank_list
from rankguard.launcher.address import publish_address
from rankguard.launcher.controller_link import ControllerLink, ControllerLost, start_controller
from rankguard.launcher.lifeline import Lifeline
from rankguard.launcher.linux import adopt_orphans
from rankguard.launcher.local_rank import LocalRank
from rankguard.launcher.lookout import look_at
from rankguard.launcher.oom import OomWatch
from rankguard.launcher.options.resolve import Options
from rankguard.launcher.output.journal import Journal, printable
from rankguard.launcher.output.verdict import give_verdict
from rankguard.launcher.processes import Family, descendants, kill_for_good, reap_all
from rankguard.launcher.saving.history import write_history
from rankguard.launcher.start.spawner import Spawner
from rankguard.launcher.worker_process import end_processes
from rankguard.proto import control_pb2 as pb
from rankguard.proto.token import peer_secret

if TYPE_CHECKING:
    from rankguard.launcher.saving.vault import Vault

_HEALTH_SECONDS = 0.25
_GRACE_SECONDS = 1.0
_GRACE_AFTER_SIGNAL_SECONDS = 30.0
_CONTROLLER_SECONDS = 10.0  # to act on a signal
_SIGNALLED = 128
_LOADER_SECONDS = 0.2  # a loader's worker may die of a scheduler's signal before we hear that signal


class _Abandoned(Exception):
    """The process that the user started is gone."""


def run_job(options: Options, token: str, journal: Journal, lifeline: int) -> int:
    """Runs the job to its end, and returns the exit code."""

    async def supervise() -> int:
        try:
            return await Agent(options, token, journal, lifeline).run()
        finally:
            kill_for_good(descendants)  # before asyncio waits for threads that are looking at those processes

    adopt_orphans()
    try:
        return asyncio.run(supervise())
    finally:
        reap_all()
        journal.remove_empty_folders()
        journal.close(lambda: bool(select.select([lifeline], [], [], 0)[0]))  # a signal, or the keeper's death


class Agent:
    def __init__(self, options: Options, token: str, journal: Journal, lifeline: int) -> None:
        self._token = token
        self._options = options
        self._journal = journal
        self._family = Family()
        self._controller = ControllerLink()
        self._tasks: set[asyncio.Task[None]] = set()
        self._outcome: asyncio.Future[pb.End] = asyncio.get_running_loop().create_future()
        self._lifeline = Lifeline(lifeline, options.signals, self._signalled, lambda: self._fail(_Abandoned()))
        self._announce_job()
        self._spawner = Spawner(options, self._family, journal, self._background)
        self._oom = OomWatch()
        self._arena_fd = os.memfd_create("rankguard-snapshots")
        self._store_ports: dict[int, int] = {}
        self._supervised = options.uses_api
        self._withdraw_address: Callable[[], None] = lambda: None
        self._ended = pb.Order()  # the job_ended notice, which waits for its moment
        self._ranks = {n: LocalRank(n, options, journal, self._oom, self._report) for n in options.layout.ranks}

    async def run(self) -> int:
        self._controller.send(pb.AgentMessage(hello=self._hello()))
        self._background(self._follow_orders())
        self._background(self._watch_health())
        try:
            end = await self._outcome
        except Exception as error:
            return await self._end_unordered(error)
        if end.exit_code > _SIGNALLED and not end.out_of_time:  # the workers may have something to say, and to save
            number, grace = end.exit_code - _SIGNALLED, self._grace(_GRACE_AFTER_SIGNAL_SECONDS)
            self._journal.say(f"rankguard: passing on {signal_name(number)}; the workers have {grace:g} s to end")
            self._journal.show_workers = True
            await self._end_job(grace, number)
            self._give_verdict(end)
        else:
            self._give_verdict(end)
            await self._end_job(self._grace(_GRACE_SECONDS))
        return end.exit_code

    @cached_property
    def _vault(self) -> "Vault":
        from rankguard.launcher.saving.vault import Vault  # numpy is slow to load, and other jobs have no use for it

        return Vault(self._options, self._journal, self._arena_fd, self._ranks, self._controller.send, self._background)

    # The start

    def _announce_job(self) -> None:
        options, layout = self._options, self._options.layout
        if layout.sim_level is None:
            what = f"running {options.task.name} on {count(layout.world_size, 'rank')}; fault modes: {options.modes}"
        else:
            what = f"dry run of {options.task.name} as {rank_list(layout.ranks)} of {layout.world_size}, with no peers"
        self._journal.event(
            "job_started",
            f"{what}; logs in {self._journal.folder}",
            script=options.task.name,
            world_size=layout.world_size,
            modes=options.modes.enabled,
        )
        for warning in options.warnings:
            self._journal.warn(warning)

    def _hello(self) -> pb.Hello:
        options = self._options
        job = pb.JobSpec(
            world_size=len(self._ranks),
            max_restarts=options.max_restarts,
            modes=options.modes.enabled,
            uses_api=options.uses_api,
            arrival_seconds=options.rendezvous.arrival_seconds,
            dry_run=options.layout.sim_level is not None,
        )
        job.MergeFrom(options.protection.job)
        return pb.Hello(
            host=socket.gethostname(),
            address=options.rendezvous.address,
            ranks=self._ranks,
            log_dir=printable(str(self._journal.folder)) if self._journal.keeps_logs else "",
            log_stem=options.output.log_stem,
            job=job,
        )

    # Orders

    async def _follow_orders(self) -> None:
        if self._options.protection.named_folder:
            await self._vault.open()
        endpoint = await start_controller(self._options, self._token, self._family, self._journal)
        self._withdraw_address = publish_address(self._journal, endpoint)
        async for order in self._controller.orders(endpoint, self._token):
            ranks = [self._ranks[number] for number in order.ranks or self._ranks if number in self._ranks]
            match order.WhichOneof("body"):
                case "notice" if order.notice.event == "job_ended":
                    self._ended = order
                case "notice":
                    self._journal.record(order.notice, order.generation)
                case "start":
                    self._background(self._start(ranks, order))
                case "look":
                    self._background(self._look(order.look))
                case "errands":
                    self._ranks[0].page.ask(order.errands.orders)
                case "recall" | "stand_in" | "persist":
                    self._background(self._vault.carry_out(order))
                case "form":
                    self._vault.complete_form(order)
                    for rank in ranks:
                        rank.send(order)
                case "end":
                    self._outcome.set_result(order.end)
                case _:
                    for rank in ranks:
                        rank.send(order)

    async def _start(self, ranks: Sequence[LocalRank], order: pb.Order) -> None:
        """No new process starts until the old ones are gone: it might connect to their store."""
        whole_restart = order.start.restart_count not in self._store_ports
        old = [process for rank in ranks if (process := rank.dismiss())]
        await end_processes(old, lambda: self._grace(_GRACE_SECONDS) if whole_restart else 0.0)
        if whole_restart:
            if self._store_ports:
                await self._spawner.kill_strays()
            rendezvous = self._options.rendezvous
            self._store_ports[order.start.restart_count] = rendezvous.store_port or rendezvous.claim_port()
        self._journal.show_workers = True
        blanks = [await self._spawner.take() for _ in ranks]
        for rank, blank in zip(ranks, blanks, strict=True):  # all at once, so that none fails before all have started
            assignment = pb.Assignment(
                generation=order.generation,
                address=self._options.rendezvous.address,
                peer_secret=peer_secret(self._token),
            )
            rank.seat(blank, assignment, order.start, self._store_port, self._arena_fd)
            self._background(rank.follow(lambda: self._lifeline.first is not None))

    @property
    def _store_port(self) -> int:
        """For a script that forms its own group. Unless the user chose it, each restart has a new one."""
        return self._store_ports[max(self._store_ports)] if self._store_ports else 0

    async def _look(self, look: pb.Look) -> None:
        children = {number: rank.child for number, rank in self._ranks.items() if rank.child}
        leaders = {number: child.pid for number, child in children.items()}
        try:
            seen = await asyncio.to_thread(look_at, leaders, self._store_port, look.all_stacks)
        except Exception as error:  # a host that is short of threads or descriptors may still train
            seen = []
            self._journal.warn(f"cannot look at the ranks: {error}", once=True)
        current = [sighting for sighting in seen if self._ranks[sighting.rank].child is children[sighting.rank]]
        for sighting in current:
            if fault := self._ranks[sighting.rank].failing():
                sighting.failing.CopyFrom(fault)
        self._controller.send(pb.AgentMessage(sightings=pb.Sightings(ranks=current)))

    # Reports

    def _report(self, report: pb.Report) -> None:
        match report.WhichOneof("body"):
            case "imported":
                return self._background(self._spawner.learn(report.imported.names))
            case "cold":
                return self._spawner.go_cold(report.cold.text)
            case "ask" | "snapped" | "handed":
                return self._vault.hear(report)
            case "fault" if "DataLoader worker (pid" in report.fault.message:
                self._send_health()
                asyncio.get_running_loop().call_later(
                    _LOADER_SECONDS, self._controller.send, pb.AgentMessage(report=report)
                )
                return None
            case "exited" if report.exited.code:
                return self._report_failure(report)
            case "ready":
                self._supervised = True
                self._send_health()
            case "fault" | "exited" | "finished" | "paused":
                self._send_health()  # the controller judges these by how far the job had come
        return self._controller.send(pb.AgentMessage(report=report))

    def _report_failure(self, report: pb.Report) -> None:
        self._send_health()
        if self._journal.show_workers and not (self._supervised or self._lifeline.first):
            report.exited.alike.extend(n for n, rank in self._ranks.items() if rank.is_failing_like(report.exited))
            self._journal.show_workers = False  # a verdict or a restart follows, and the rest is echoes
        if not self._supervised:
            self._report_earlier_records(self._ranks[report.rank], report.exited.code)
        self._controller.send(pb.AgentMessage(report=report))

    def _report_earlier_records(self, dead: LocalRank, code: int) -> None:
        """The first rank to raise need not be the first to exit."""
        own = dead.record()
        records = [(record, rank.number) for rank in self._ranks.values() if rank.child and (record := rank.record())]
        for record, number in sorted(records, key=lambda pair: pair[0].written):
            if (record.written < own.written if own else code > 0) and not record.fault.echo:
                self._controller.send(pb.AgentMessage(report=pb.Report(rank=number, fault=record.fault)))

    def _signalled(self, number: int) -> None:
        signalled = pb.Signalled(signal=number)
        if number in self._options.stop_signals:
            signalled.save_seconds = self._grace(_GRACE_AFTER_SIGNAL_SECONDS)
            for rank in self._ranks.values():
                rank.page.warned = 1
        self._controller.send(pb.AgentMessage(signalled=signalled))
        asyncio.get_running_loop().call_later(
            signalled.save_seconds + _CONTROLLER_SECONDS, self._fail, ControllerLost("it does not answer")
        )

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_SECONDS)
            self._send_health()
            self._family.reap_orphans()
            self._oom.sample()
            for rank in self._ranks.values():
                rank.tick()

    def _send_health(self) -> None:
        batch = pb.HealthBatch(ranks=[rank.health() for rank in self._ranks.values()])
        self._controller.send(pb.AgentMessage(health=batch))

    # The end

    def _give_verdict(self, end: pb.End) -> None:
        journal, protection = self._journal, self._options.protection
        for rank in self._ranks.values() if not end.exit_code else ():
            for left in rank.injections:
                journal.warn(f"--inject {left.kind}:{left.rank}:{left.step} never struck: no such step ran")
        if protection.asked_for and not (end.exit_code or self._supervised):
            journal.warn(f"{protection.asked_for} had no effect: the task called no resilient function")
        if protection.history_file and self._supervised:
            write_history(protection.history_file, end.history, journal.warn)
        give_verdict(
            journal, self._ended, end, self._vault.archive.how_to_resume(end.exit_code) if self._supervised else ""
        )

    async def _end_unordered(self, error: Exception) -> int:
        self._journal.show_workers = False
        if isinstance(error, _Abandoned):
            code, reason = _SIGNALLED + signal.SIGKILL, "the launcher was killed"
        elif number := self._lifeline.first:  # the controller did not live to act on it
            code, reason = _SIGNALLED + number, f"the launcher got {signal_name(number)}"
        elif isinstance(error, UsageError | ControllerLost):
            code, reason = 2 if isinstance(error, UsageError) else 1, str(error)
        else:
            code, reason = 1, f"rankguard's agent failed: {error!r}"
            self._journal.log(self._journal.scheduler_fd, "".join(traceback.format_exception(error)).encode())
        self._journal.job_ended(code, reason)
        if code == 1:
            self._journal.say(f"  log:     {self._journal.folder / 'scheduler.log'}")
        await self._end_job(self._grace(_GRACE_SECONDS))
        return code

    async def _end_job(self, grace: float, number: int = signal.SIGTERM) -> None:
        self._withdraw_address()
        for task in self._tasks:
            task.cancel()
        processes = [process for rank in self._ranks.values() if (process := rank.dismiss())]
        await end_processes(processes, lambda: 0.0 if self._lifeline.out_of_patience else grace, number)

    def _grace(self, default: float) -> float:
        return default if self._options.shutdown_seconds is None else self._options.shutdown_seconds

    def _background(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_done)

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)
