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
from rankguard.faults.phrases import count, rank_list
from rankguard.launcher.agent.outage import Outage
from rankguard.launcher.config.options import Options
from rankguard.launcher.config.sources.ato_file import write_history
from rankguard.launcher.controller.address_file import AddressFile
from rankguard.launcher.controller.client import ControllerClient
from rankguard.launcher.controller.failover_record import FailoverRecorder
from rankguard.launcher.controller.placement import HostPlacement, ranks_on
from rankguard.launcher.controller.process import ControllerProcess
from rankguard.launcher.controller.stream import HostLeaving
from rankguard.launcher.health.user_check import check_health
from rankguard.launcher.logs.job_log import JobLog, printable
from rankguard.launcher.logs.verdict import give_verdict
from rankguard.launcher.parent_pipe import ParentPipe
from rankguard.launcher.system.linux import adopt_orphans
from rankguard.launcher.system.processes import ProcessTree, descendants, kill_for_good, reap_all
from rankguard.launcher.system.store_port import StorePort
from rankguard.launcher.system.tasks import Tasks
from rankguard.launcher.workers.jax_coordination import Coordination
from rankguard.launcher.workers.pool import GRACE_SECONDS, WorkerPool
from rankguard.launcher.workers.spawner import Spawner
from rankguard.launcher.workers.stack_probe import group_by_stack
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import PROTOCOL, RESUMABLE, SIGNALLED
from rankguard.proto.events import JobEndedEvent, JobStartedEvent
from rankguard.proto.security.keys import derive_keys
from rankguard.proto.security.session import peer_secret
from rankguard.state.disk.lock import FolderLock

if TYPE_CHECKING:
    from rankguard.launcher.snapshots.manager import SnapshotManager

_TASK_CHARACTERS = 200
_GRACE_AFTER_SIGNAL_SECONDS = 30.0
_CONTROLLER_SECONDS = 10.0  # to act on a signal, or to tell all hosts of the end


def run_job(options: Options, token: str, job_log: JobLog, parent_pipe: int, lock: FolderLock | None) -> int:
    """Runs the job to its end, and returns the exit code."""

    async def supervise() -> int:
        try:
            return await Agent(options, token, job_log, parent_pipe, address_file, lock).run()
        finally:
            kill_for_good(descendants)  # before asyncio waits for threads that are looking at those processes

    def interrupted() -> bool:
        return bool(select.select([parent_pipe], [], [], 0)[0])  # a signal, or the parent process's death

    adopt_orphans()
    address_file = AddressFile(job_log)
    try:
        return asyncio.run(supervise())
    finally:
        for number in options.signals:  # asyncio has put the defaults back, which would replace the job's code
            signal.signal(number, signal.SIG_IGN)
        reap_all()
        job_log.flush(interrupted)
        address_file.remove()
        job_log.remove_empty_folders()
        job_log.close(interrupted)


class Agent:
    def __init__(
        self,
        options: Options,
        token: str,
        job_log: JobLog,
        parent_pipe: int,
        address_file: AddressFile,
        lock: FolderLock | None,
    ) -> None:
        self._folder_lock = lock
        self._options, self._job_log = options, job_log
        self._process_tree, self._placement, self._failover_record = ProcessTree(), HostPlacement(), FailoverRecorder()
        self._tasks = Tasks(self._fail)
        self._outcome: asyncio.Future[pb.End] = asyncio.get_running_loop().create_future()
        killed = HostLeaving(SIGNALLED + signal.SIGKILL, "the launcher was killed")
        self._parent_pipe = ParentPipe(parent_pipe, options.signals, self._signalled, lambda: self._fail(killed))
        self._announce_job()
        spawner = Spawner(options, self._process_tree, job_log, self._tasks.start)
        keys = derive_keys(token)  # while the fork server imports the framework
        self._secret = peer_secret(keys.peer, options.rendezvous.encrypts_state)
        self._controller = ControllerProcess(options, token, keys, self._process_tree, job_log.scheduler_fd)
        self._controller_client = ControllerClient(options, token, keys, job_log, self._controller)
        self._pool = WorkerPool(
            options,
            job_log,
            spawner,
            Coordination(options, self._process_tree, job_log.scheduler_fd, self._tasks),
            self._controller_client,
            self._failover_record,
            self._tasks,
            self._process_tree,
            signalled=lambda: self._parent_pipe.first is not None,
            for_snapshot_manager=lambda report: self._snapshot_manager.collector.hear(report),
            drop_out=self._drop_out,
        )
        self._outage = Outage(options, self._controller_client, self._pool, self._failover_record)
        self._prepared = asyncio.Event()  # for its ranks to start
        self._store_port: StorePort | None = None
        self._address_file = address_file
        self._ended = pb.Order()  # the job_ended notice, which waits for its moment
        self._last_signal: list[pb.AgentMessage] = []
        self._unfit: HostLeaving | None = None
        self._was_spare = self._retired = self._saved_alone = False

    async def run(self) -> int:
        self._tasks.start(self._take_part())
        self._tasks.start(self._keep_watch())
        try:
            end = await self._outcome
        except Exception as error:
            return await self._end_unordered(error)
        await self._controller_client.leave()
        if end.exit_code > SIGNALLED and not end.out_of_time:  # the workers may have something to say, and to save
            number, grace = end.exit_code - SIGNALLED, self._options.grace(_GRACE_AFTER_SIGNAL_SECONDS)
            self._job_log.say(f"rankguard: passing on {signal_name(number)}; the workers have {grace:g} s to end")
            self._job_log.show_workers = True
            await self._end_job(grace, number)
            self._give_verdict(end)
        else:
            self._give_verdict(end)
            await self._end_job(self._options.grace(GRACE_SECONDS))
        await self._controller.ended(_CONTROLLER_SECONDS)
        return end.exit_code

    @cached_property
    def _snapshot_manager(self) -> "SnapshotManager":
        from rankguard.launcher.snapshots.manager import (
            SnapshotManager,  # numpy is slow to load, and other jobs have no use for it
        )

        return SnapshotManager(
            self._options,
            self._job_log,
            self._placement,
            self._pool,
            self._controller_client,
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
        self._job_log.event(
            JobStartedEvent(script=options.task.name, world_size=layout.world_size, modes=options.modes.enabled),
            f"{what}; logs in {self._job_log.folder}",
        )
        for warning in options.warnings:
            self._job_log.warn(warning)

    async def _take_part(self) -> None:
        try:
            await self._check_health()
        except HostLeaving as unfit:
            if not (self._options.rendezvous.spares and await self._controller_client.is_relied_on()):
                raise
            self._unfit, self._retired = unfit, True  # it calls once, so that the controller starts and knows the job
        self._outage.begin()
        try:
            await self._controller_client.run(self._greet, self._obey)
        except HostLeaving as leaving:  # the controller keeps dying, or is of another version
            if leaving.exit_code not in (1, 2) or not any(self._pool.commit_indices):
                raise
            await self._leave(HostLeaving(RESUMABLE, str(leaving)))

    async def _check_health(self) -> None:
        await self._pool.gpus.admit()
        if command := self._options.health_check:
            await check_health(command, self._options.rendezvous.arrival_seconds, self._process_tree, self._job_log)

    def _greet(self, reached_from: str) -> list[pb.AgentMessage]:
        if self._store_port is None:
            self._options = self._options.with_address(self._options.rendezvous.address or reached_from)
            rendezvous = self._options.rendezvous
            self._store_port = StorePort(rendezvous.address, rendezvous.store_port)
            self._pool.next_store_port = self._store_port.number
            self._address_file.publish(self._controller_client.endpoint, rendezvous.tls.authority)
        reports = (pb.AgentMessage(report=report) for report in self._failover_record.reports())
        return [pb.AgentMessage(hello=self._hello()), self._pool.health(), *reports, *self._last_signal]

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
            agent=self._placement.agent,
            host=socket.gethostname(),
            address=rendezvous.address,
            size=len(layout.ranks),
            node=layout.node if layout.sim_level is None else None,
            first_rank=layout.ranks.start if layout.sim_level is not None else 0,
            log_dir=printable(str(self._job_log.folder)) if self._job_log.keeps_logs else "",
            log_stem=options.log_stem,
            log_identity=self._job_log.identity,
            snapshot_server_port=self._snapshot_manager.snapshot_server_port if rendezvous.spread else 0,
            store_port=self._pool.next_store_port,
            runs_controller=self._controller.runs,
            failover_record=self._failover_record.for_hello(),
            job=job,
        )

    def _note_membership(self, membership: pb.Membership) -> None:
        placement = self._placement
        placement.update(membership)
        self._controller_client.hosts = len(membership.slots)
        self._job_log.note_log_writer(placement.agent in membership.log_writers)
        self._was_spare |= placement.index is None and bool(membership.slots)
        if placement.index is not None and not self._pool.ranks:
            self._options = self._options.with_slot(ranks_on(placement.slot), placement.index, len(membership.slots))
            self._pool.take_slot(self._options, membership.fresh)
            self._tasks.start(self._prepare(membership.fresh))
        if self._options.rendezvous.spread:
            self._snapshot_manager.note_membership()

    async def _prepare(self, fresh: bool) -> None:
        protection = self._options.protection
        try:
            if protection.named_folder or protection.resume_from or self._options.rendezvous.spread:
                await self._snapshot_manager.open(fresh)
        except UsageError as error:
            if fresh and self._options.rendezvous.spread:  # if it just left, the others would wait for a new host
                self._controller_client.send(pb.AgentMessage(cannot_start=pb.CannotStart(reason=printable(str(error)))))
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
        working = list(filter(self._failover_record.is_working, self._pool.ranks)) if order.HasField("stop") else []
        self._failover_record.note_order(order)
        match order.WhichOneof("body"):
            case "membership":
                self._note_membership(order.membership)
            case "notice" if order.notice.event == JobEndedEvent.NAME:
                self._ended = order
            case "notice":
                self._job_log.record(order.notice, order.generation)
            case "refusal" if order.refusal.exit_code:
                raise HostLeaving(order.refusal.exit_code, order.refusal.reason)
            case "end":
                self._outcome.set_result(order.end)
                return False
            case None | "controller_state" | "refusal":
                pass
            case _ if self._placement.index is not None:
                self._obey_with_ranks(order, working)
        return True

    def _obey_with_ranks(self, order: pb.Order, working: list[int]) -> None:
        pool = self._pool
        match order.WhichOneof("body"):
            case "start":
                self._use_store_port(order.start)
                if pool.named_in(order):
                    pool.start(order, self._secret, self._prepared)
            case "stop":
                pool.stop(order, working)
            case "probe" if order.probe.stack_query:
                self._answer(self._stack_query(order.probe))
            case "probe":
                self._answer(pool.probe(order.probe))
            case "actions":
                if 0 in pool.ranks:
                    pool.ranks[0].page.request_actions(order.actions.bits)
            case "list_saved":
                self._answer(self._snapshot_manager.list_saved(order, self._prepared))
            case "persist":
                self._answer(self._snapshot_manager.persist(order.persist))
            case "report_from_memory":
                pool.call_off_starts(order)
                self._tasks.start(self._snapshot_manager.report_from_memory(order))
            case "retire":
                self._tasks.start(self._retire(order.retire.reason))
            case body:
                if body == "form":
                    self._snapshot_manager.complete_form(order)
                for rank in pool.named_in(order):
                    rank.send(order)

    def _use_store_port(self, start: pb.Start) -> None:
        if (port := self._store_port) and not start.hold:
            port.release() if self._options.uses_api else port.renew()
            self._pool.next_store_port = port.number
            self._pool.send_health()

    def _answer(self, answer: Awaitable[pb.AgentMessage]) -> None:
        async def reply(send: Callable[[pb.AgentMessage], None]) -> None:
            send(await answer)

        self._tasks.start(reply(self._controller_client.reply_later()))

    async def _stack_query(self, probe: pb.Probe) -> pb.AgentMessage:
        groups = group_by_stack((await self._pool.probe(probe)).probe_results.ranks)
        return pb.AgentMessage(stacks=pb.Stacks(stack_query=probe.stack_query, groups=groups))

    async def _retire(self, reason: str) -> None:
        self._retired = True
        await self._pool.end(lambda: 0.0)
        await self._snapshot_manager.flush_to_buddy()
        raise HostLeaving(RESUMABLE, f"this host is retired: {reason}")

    async def _drop_out(self, reason: str) -> None:
        """With no buddy to keep its state, the host saves that itself."""
        if self._placement.buddy:
            await self._retire(reason)
        self._retired = self._options.rendezvous.spread
        await self._leave(HostLeaving(RESUMABLE, f"this host is retired: {reason}"))

    # Watching

    def _signalled(self, number: int) -> None:
        signalled = pb.Signalled(signal=number)
        if number in self._options.stop_signals:
            signalled.save_seconds = self._options.grace(_GRACE_AFTER_SIGNAL_SECONDS)
            for rank in self._pool.ranks.values():
                rank.page.stop_requested = 1
        self._last_signal = [pb.AgentMessage(signalled=signalled)]
        self._controller_client.send(self._last_signal[0])
        unanswered = HostLeaving(SIGNALLED + number, f"the launcher got {signal_name(number)}")
        asyncio.get_running_loop().call_later(signalled.save_seconds + _CONTROLLER_SECONDS, self._fail, unanswered)

    async def _keep_watch(self) -> None:
        while not (leaving := self._outage.judge(self._parent_pipe.first, time.monotonic())):
            await asyncio.sleep(self._controller_client.report_seconds)
            self._pool.tick()
            self._process_tree.reap_orphans()
        await self._leave(leaving)

    async def _leave(self, leaving: HostLeaving) -> NoReturn:
        """With no controller to see to the job's state."""
        self._saved_alone = leaving.exit_code == RESUMABLE and bool(self._pool.ranks)
        if self._saved_alone:
            await self._pool.end(lambda: 0.0)
            await self._snapshot_manager.save_alone()
        elif not leaving.exit_code and self._pool.supervised:
            await self._snapshot_manager.finish_writes()
        raise leaving

    # The end

    def _give_verdict(self, end: pb.End) -> None:
        job_log, protection, supervised = self._job_log, self._options.protection, self._pool.supervised
        for rank in self._pool.ranks.values() if not end.exit_code else ():
            for left in rank.injections:
                job_log.warn(f"--inject {left.kind}:{left.rank}:{left.step} never struck: no such step ran")
        if protection.asked_for and self._pool.ranks and not (end.exit_code or supervised):
            job_log.warn(f"{protection.asked_for} had no effect: the task called no resilient function")
        if protection.history_file and supervised and job_log.is_log_writer:
            write_history(protection.history_file, end.ato_counts, job_log.warn)
        give_verdict(job_log, self._ended, end, self._how_to_resume(end))

    def _how_to_resume(self, end: pb.End) -> str:
        has_run = self._pool.supervised and self._placement.membership.job and end.exit_code != 2
        return self._snapshot_manager.checkpoint_writer.how_to_resume(end) if has_run else ""

    async def _end_unordered(self, error: Exception) -> int:
        self._job_log.show_workers = False
        if isinstance(error, HostLeaving | UsageError):
            code, reason = error.exit_code if isinstance(error, HostLeaving) else 2, str(error)
        else:
            code, reason = 1, f"rankguard's agent failed: {error!r}"
            self._job_log.scheduler_log.write("".join(traceback.format_exception(error)).encode())
        self._tasks.cancel()
        await self._controller_client.leave(f"has left: {printable(reason)}")
        self._job_log.job_ended(code, reason, only_here=self._options.rendezvous.spread)
        if code == 1:
            self._job_log.say(f"  log:     {self._job_log.folder / 'scheduler.log'}")
        elif self._saved_alone and (saved := self._how_to_resume(pb.End(exit_code=code))):
            self._job_log.say(f"  saved:   {saved}")
        await self._end_job(self._options.grace(GRACE_SECONDS))
        if self._retired and self._controller.runs:
            self._job_log.say("rankguard: this host runs the controller, so it stays until the job ends")
            while self._controller.runs and not (self._parent_pipe.first or self._parent_pipe.out_of_patience):
                await self._controller.ended(self._controller_client.report_seconds)
            if self._parent_pipe.first in self._options.stop_signals:  # the other hosts need it for their last save
                await self._controller.ended(self._options.grace(_GRACE_AFTER_SIGNAL_SECONDS))
        return code

    async def _end_job(self, grace: float, number: int = signal.SIGTERM) -> None:
        self._address_file.withdraw()
        self._tasks.cancel()
        if self._store_port and self._options.rendezvous.spread:
            self._snapshot_manager.close()
        await self._pool.end(lambda: 0.0 if self._parent_pipe.out_of_patience else grace, number)

    def _fail(self, error: BaseException) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)
