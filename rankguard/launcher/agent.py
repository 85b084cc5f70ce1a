"""The agent of one host: joins the job, carries out the controller's orders, and goes on while that is away."""

import asyncio
import select
import signal
import socket
import time
import traceback
from collections.abc import Awaitable, Callable
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, NoReturn

from rankguard.errors import UsageError
from rankguard.faults.classify import signal_name
from rankguard.faults.wording import count, rank_list
from rankguard.launcher.config.ato_file import write_history
from rankguard.launcher.config.resolve import Options
from rankguard.launcher.controller.address_file import AddressFile
from rankguard.launcher.controller.client import Uplink
from rankguard.launcher.controller.failover_record import Recollection
from rankguard.launcher.controller.outage import Absence
from rankguard.launcher.controller.placement import Lineup, ranks_on
from rankguard.launcher.controller.process import ControllerProcess
from rankguard.launcher.controller.stream import Parting
from rankguard.launcher.health.user_check import check_health
from rankguard.launcher.logs.job_log import Journal, printable
from rankguard.launcher.logs.verdict import give_verdict
from rankguard.launcher.parent_pipe import Lifeline
from rankguard.launcher.system.linux import adopt_orphans
from rankguard.launcher.system.processes import Family, descendants, kill_for_good, reap_all
from rankguard.launcher.system.store_port import StorePort
from rankguard.launcher.system.tasks import Tasks
from rankguard.launcher.workers.jax_coordination import Coordination
from rankguard.launcher.workers.pool import GRACE_SECONDS, Crew
from rankguard.launcher.workers.spawner import Spawner
from rankguard.launcher.workers.stack_probe import group_by_stack
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import PROTOCOL, RESUMABLE, SIGNALLED
from rankguard.proto.security.keys import derive_keys
from rankguard.proto.security.session import peer_secret
from rankguard.state.disk.lock import FolderLock

if TYPE_CHECKING:
    from rankguard.launcher.snapshots.manager import Vault

_TASK_CHARACTERS = 200
_GRACE_AFTER_SIGNAL_SECONDS = 30.0
_CONTROLLER_SECONDS = 10.0  # to act on a signal, or to tell all hosts of the end


def run_job(options: Options, token: str, journal: Journal, lifeline: int, lock: FolderLock | None) -> int:
    """Runs the job to its end, and returns the exit code."""

    async def supervise() -> int:
        try:
            return await Agent(options, token, journal, lifeline, address_file, lock).run()
        finally:
            kill_for_good(descendants)  # before asyncio waits for threads that are looking at those processes

    def interrupted() -> bool:
        return bool(select.select([lifeline], [], [], 0)[0])  # a signal, or the keeper's death

    adopt_orphans()
    address_file = AddressFile(journal)
    try:
        return asyncio.run(supervise())
    finally:
        for number in options.signals:  # asyncio has put the defaults back, which would replace the job's code
            signal.signal(number, signal.SIG_IGN)
        reap_all()
        journal.flush(interrupted)
        address_file.remove()
        journal.remove_empty_folders()
        journal.close(interrupted)


class Agent:
    def __init__(
        self,
        options: Options,
        token: str,
        journal: Journal,
        lifeline: int,
        address_file: AddressFile,
        lock: FolderLock | None,
    ) -> None:
        self._folder_lock = lock
        self._options, self._journal = options, journal
        self._family, self._lineup, self._recollection = Family(), Lineup(), Recollection()
        self._tasks = Tasks(self._fail)
        self._outcome: asyncio.Future[pb.End] = asyncio.get_running_loop().create_future()
        killed = Parting(SIGNALLED + signal.SIGKILL, "the launcher was killed")
        self._lifeline = Lifeline(lifeline, options.signals, self._signalled, lambda: self._fail(killed))
        self._announce_job()
        spawner = Spawner(options, self._family, journal, self._tasks.start)
        keys = derive_keys(token)  # while the template imports the framework
        self._secret = peer_secret(keys.peer, options.rendezvous.encrypts_state)
        self._controller = ControllerProcess(options, token, keys, self._family, journal.scheduler_fd)
        self._uplink = Uplink(options, token, keys, journal, self._controller)
        self._crew = Crew(
            options,
            journal,
            spawner,
            Coordination(options, self._family, journal.scheduler_fd, self._tasks),
            self._uplink,
            self._recollection,
            self._tasks,
            self._family,
            signalled=lambda: self._lifeline.first is not None,
            for_vault=lambda report: self._vault.intake.hear(report),
            drop_out=self._drop_out,
        )
        self._absence = Absence(options, self._uplink, self._crew, self._recollection)
        self._prepared = asyncio.Event()  # for its ranks to start
        self._store_port: StorePort | None = None
        self._address_file = address_file
        self._ended = pb.Order()  # the job_ended notice, which waits for its moment
        self._last_signal: list[pb.AgentMessage] = []
        self._unfit: Parting | None = None
        self._was_spare = self._retired = self._saved_alone = False

    async def run(self) -> int:
        self._tasks.start(self._take_part())
        self._tasks.start(self._keep_watch())
        try:
            end = await self._outcome
        except Exception as error:
            return await self._end_unordered(error)
        await self._uplink.leave()
        if end.exit_code > SIGNALLED and not end.out_of_time:  # the workers may have something to say, and to save
            number, grace = end.exit_code - SIGNALLED, self._options.grace(_GRACE_AFTER_SIGNAL_SECONDS)
            self._journal.say(f"rankguard: passing on {signal_name(number)}; the workers have {grace:g} s to end")
            self._journal.show_workers = True
            await self._end_job(grace, number)
            self._give_verdict(end)
        else:
            self._give_verdict(end)
            await self._end_job(self._options.grace(GRACE_SECONDS))
        await self._controller.ended(_CONTROLLER_SECONDS)
        return end.exit_code

    @cached_property
    def _vault(self) -> "Vault":
        from rankguard.launcher.snapshots.manager import (
            Vault,  # numpy is slow to load, and other jobs have no use for it
        )

        return Vault(
            self._options,
            self._journal,
            self._lineup,
            self._crew,
            self._uplink,
            self._tasks,
            self._secret,
            self._folder_lock,
        )

    # Joining

    def _announce_job(self) -> None:
        options, layout = self._options, self._options.layout
        if layout.sim_level is None:
            here = f", {layout.local_size} of them here" * (layout.local_size < layout.world_size)
            what = (
                f"running {options.task.name} on {count(layout.world_size, 'rank')}{here}; fault modes: {options.modes}"
            )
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

    async def _take_part(self) -> None:
        try:
            await self._check_health()
        except Parting as unfit:
            if not (self._options.rendezvous.spares and await self._uplink.is_relied_on()):
                raise
            self._unfit, self._retired = unfit, True  # it calls once, so that the controller starts and knows the job
        self._absence.begin()
        try:
            await self._uplink.run(self._greet, self._obey)
        except Parting as parting:  # the controller keeps dying, or is of another version
            if parting.exit_code not in (1, 2) or not any(self._crew.marks):
                raise
            await self._leave(Parting(RESUMABLE, str(parting)))

    async def _check_health(self) -> None:
        await self._crew.gpus.admit()
        if command := self._options.health_check:
            await check_health(command, self._options.rendezvous.arrival_seconds, self._family, self._journal)

    def _greet(self, reached_from: str) -> list[pb.AgentMessage]:
        if self._store_port is None:
            self._options = self._options.at(self._options.rendezvous.address or reached_from)
            rendezvous = self._options.rendezvous
            self._store_port = StorePort(rendezvous.address, rendezvous.store_port)
            self._crew.next_store_port = self._store_port.number
            self._address_file.publish(self._uplink.endpoint, rendezvous.tls.authority)
        reports = (pb.AgentMessage(report=report) for report in self._recollection.reports())
        return [pb.AgentMessage(hello=self._hello()), self._crew.health(), *reports, *self._last_signal]

    def _hello(self) -> pb.Hello:
        options, layout, rendezvous = self._options, self._options.layout, self._options.rendezvous
        job = pb.JobSpec(
            world_size=layout.world_size if layout.sim_level is None else len(layout.ranks),
            max_restarts=options.max_restarts,
            modes=options.modes.enabled,
            uses_api=options.uses_api,
            injects=bool(options.injections),
            imports_api=options.imports_api,
            arrival_seconds=rendezvous.arrival_seconds,
            dry_run=layout.sim_level is not None,
            spares=rendezvous.spares,
            host_seconds=rendezvous.host_seconds,
            run_id=rendezvous.run_id,
            task=printable(options.task.name)[-_TASK_CHARACTERS:],
        )
        job.MergeFrom(options.protection.job)
        return pb.Hello(
            protocol=PROTOCOL,
            version=version("rankguard"),
            agent=self._lineup.agent,
            host=socket.gethostname(),
            address=rendezvous.address,
            size=len(layout.ranks),
            node=layout.node if layout.sim_level is None else None,
            first_rank=layout.ranks.start if layout.sim_level is not None else 0,
            log_dir=printable(str(self._journal.folder)) if self._journal.keeps_logs else "",
            log_stem=options.log_stem,
            log_identity=self._journal.identity,
            depot_port=self._vault.depot_port if rendezvous.spread else 0,
            store_port=self._crew.next_store_port,
            runs_controller=self._controller.runs,
            recollection=self._recollection.for_hello(),
            job=job,
        )

    def _note_roster(self, roster: pb.Roster) -> None:
        lineup = self._lineup
        lineup.update(roster)
        self._uplink.hosts = len(roster.seats)
        self._journal.note_scribe(lineup.agent in roster.scribes)
        self._was_spare |= lineup.index is None and bool(roster.seats)
        if lineup.index is not None and not self._crew.ranks:
            self._options = self._options.seated(ranks_on(lineup.seat), lineup.index, len(roster.seats))
            self._crew.take_seat(self._options, roster.fresh)
            self._tasks.start(self._prepare(roster.fresh))
        if self._options.rendezvous.spread:
            self._vault.note_roster()

    async def _prepare(self, fresh: bool) -> None:
        protection = self._options.protection
        try:
            if protection.named_folder or protection.resume_from or self._options.rendezvous.spread:
                await self._vault.open(fresh)
        except UsageError as error:
            if fresh and self._options.rendezvous.spread:  # if it just left, the others would wait for a new host
                self._uplink.send(pb.AgentMessage(veto=pb.Veto(reason=printable(str(error)))))
                await asyncio.sleep(_CONTROLLER_SECONDS)  # the order to end cuts this short
            raise
        if self._was_spare:
            await self._check_health()
        self._prepared.set()

    # Orders

    def _obey(self, order: pb.Order) -> bool:
        """Says whether more may follow."""
        if self._unfit:
            raise self._unfit
        if self._outcome.done():
            return False
        working = list(filter(self._recollection.is_working, self._crew.ranks)) if order.HasField("stop") else []
        self._recollection.note_order(order)
        match order.WhichOneof("body"):
            case "roster":
                self._note_roster(order.roster)
            case "notice" if order.notice.event == "job_ended":
                self._ended = order
            case "notice":
                self._journal.record(order.notice, order.generation)
            case "refusal" if order.refusal.exit_code:
                raise Parting(order.refusal.exit_code, order.refusal.reason)
            case "end":
                self._outcome.set_result(order.end)
                return False
            case None | "memo" | "refusal":
                pass
            case _ if self._lineup.index is not None:
                self._obey_as_seated(order, working)
        return True

    def _obey_as_seated(self, order: pb.Order, working: list[int]) -> None:
        crew = self._crew
        match order.WhichOneof("body"):
            case "start":
                self._use_store_port(order.start)
                if crew.named_in(order):
                    crew.start(order, self._secret, self._prepared)
            case "stop":
                crew.stop(order, working)
            case "look" if order.look.survey:
                self._answer(self._survey(order.look))
            case "look":
                self._answer(crew.look(order.look))
            case "errands":
                if 0 in crew.ranks:
                    crew.ranks[0].page.ask(order.errands.orders)
            case "recall":
                self._answer(self._vault.recall(order, self._prepared))
            case "persist":
                self._answer(self._vault.persist(order.persist))
            case "stand_in":
                crew.call_off_starts(order)
                self._tasks.start(self._vault.stand_in(order))
            case "retire":
                self._tasks.start(self._retire(order.retire.reason))
            case body:
                if body == "form":
                    self._vault.complete_form(order)
                for rank in crew.named_in(order):
                    rank.send(order)

    def _use_store_port(self, start: pb.Start) -> None:
        if (port := self._store_port) and not start.hold:
            port.release() if self._options.uses_api else port.renew()
            self._crew.next_store_port = port.number
            self._crew.send_health()

    def _answer(self, answer: Awaitable[pb.AgentMessage]) -> None:
        async def reply(send: Callable[[pb.AgentMessage], None]) -> None:
            send(await answer)

        self._tasks.start(reply(self._uplink.reply_later()))

    async def _survey(self, look: pb.Look) -> pb.AgentMessage:
        groups = group_by_stack((await self._crew.look(look)).sightings.ranks)
        return pb.AgentMessage(stacks=pb.Stacks(survey=look.survey, groups=groups))

    async def _retire(self, reason: str) -> None:
        self._retired = True
        await self._crew.end(lambda: 0.0)
        await self._vault.flush_to_buddy()
        raise Parting(RESUMABLE, f"this host is retired: {reason}")

    async def _drop_out(self, reason: str) -> None:
        """With no buddy to keep its state, the host saves that itself."""
        if self._lineup.buddy:
            await self._retire(reason)
        self._retired = self._options.rendezvous.spread
        await self._leave(Parting(RESUMABLE, f"this host is retired: {reason}"))

    # Watching

    def _signalled(self, number: int) -> None:
        signalled = pb.Signalled(signal=number)
        if number in self._options.stop_signals:
            signalled.save_seconds = self._options.grace(_GRACE_AFTER_SIGNAL_SECONDS)
            for rank in self._crew.ranks.values():
                rank.page.warned = 1
        self._last_signal = [pb.AgentMessage(signalled=signalled)]
        self._uplink.send(self._last_signal[0])
        unanswered = Parting(SIGNALLED + number, f"the launcher got {signal_name(number)}")
        asyncio.get_running_loop().call_later(signalled.save_seconds + _CONTROLLER_SECONDS, self._fail, unanswered)

    async def _keep_watch(self) -> None:
        while not (parting := self._absence.judge(self._lifeline.first, time.monotonic())):
            await asyncio.sleep(self._uplink.report_seconds)
            self._crew.tick()
            self._family.reap_orphans()
        await self._leave(parting)

    async def _leave(self, parting: Parting) -> NoReturn:
        """With no controller to see to the job's state."""
        self._saved_alone = parting.exit_code == RESUMABLE and bool(self._crew.ranks)
        if self._saved_alone:
            await self._crew.end(lambda: 0.0)
            await self._vault.save_alone()
        elif not parting.exit_code and self._crew.supervised:
            await self._vault.finish_writes()
        raise parting

    # The end

    def _give_verdict(self, end: pb.End) -> None:
        journal, protection, supervised = self._journal, self._options.protection, self._crew.supervised
        for rank in self._crew.ranks.values() if not end.exit_code else ():
            for left in rank.injections:
                journal.warn(f"--inject {left.kind}:{left.rank}:{left.step} never struck: no such step ran")
        if protection.asked_for and self._crew.ranks and not (end.exit_code or supervised):
            journal.warn(f"{protection.asked_for} had no effect: the task called no resilient function")
        if protection.history_file and supervised and journal.is_scribe:
            write_history(protection.history_file, end.history, journal.warn)
        give_verdict(journal, self._ended, end, self._how_to_resume(end))

    def _how_to_resume(self, end: pb.End) -> str:
        has_run = self._crew.supervised and self._lineup.roster.job and end.exit_code != 2
        return self._vault.archive.how_to_resume(end) if has_run else ""

    async def _end_unordered(self, error: Exception) -> int:
        self._journal.show_workers = False
        if isinstance(error, Parting | UsageError):
            code, reason = error.exit_code if isinstance(error, Parting) else 2, str(error)
        else:
            code, reason = 1, f"rankguard's agent failed: {error!r}"
            self._journal.scheduler_log.write("".join(traceback.format_exception(error)).encode())
        self._tasks.cancel()
        await self._uplink.leave(f"has left: {printable(reason)}")
        self._journal.job_ended(code, reason, only_here=self._options.rendezvous.spread)
        if code == 1:
            self._journal.say(f"  log:     {self._journal.folder / 'scheduler.log'}")
        elif self._saved_alone and (saved := self._how_to_resume(pb.End(exit_code=code))):
            self._journal.say(f"  saved:   {saved}")
        await self._end_job(self._options.grace(GRACE_SECONDS))
        if self._retired and self._controller.runs:
            self._journal.say("rankguard: this host runs the controller, so it stays until the job ends")
            while self._controller.runs and not (self._lifeline.first or self._lifeline.out_of_patience):
                await self._controller.ended(self._uplink.report_seconds)
            if self._lifeline.first in self._options.stop_signals:  # the other hosts need it for their last save
                await self._controller.ended(self._options.grace(_GRACE_AFTER_SIGNAL_SECONDS))
        return code

    async def _end_job(self, grace: float, number: int = signal.SIGTERM) -> None:
        self._address_file.withdraw()
        self._tasks.cancel()
        if self._store_port and self._options.rendezvous.spread:
            self._vault.close()
        await self._crew.end(lambda: 0.0 if self._lifeline.out_of_patience else grace, number)

    def _fail(self, error: BaseException) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)
