"""The agent's main loop: it joins the job, carries out the controller's orders, and goes on while that is away."""

import asyncio
import select
import signal
import time

from rankguard.faults.classify import signal_name
from rankguard.launcher.agent import joining, rank_orders
from rankguard.launcher.agent.context import AgentContext
from rankguard.launcher.agent.outage import Outage
from rankguard.launcher.agent.shutdown import CONTROLLER_SECONDS, HostShutdown
from rankguard.launcher.config.options import Options
from rankguard.launcher.controller.address_file import AddressFile
from rankguard.launcher.controller.stream import HostLeaving
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.system.linux import adopt_orphans
from rankguard.launcher.system.processes import descendants, kill_with_cleanup, reap_all
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import RESUMABLE, SIGNALLED
from rankguard.proto.events import JobEndedEvent
from rankguard.state.disk.lock import FolderLock


def run_job(options: Options, token: str, job_log: JobLog, parent_pipe: int, lock: FolderLock | None) -> int:
    """Runs the job to its end, and returns the exit code."""

    async def run_agent() -> int:
        try:
            joining.announce_job(options, job_log)
            return await Agent(options, token, job_log, parent_pipe, address_file, lock).run()
        finally:
            kill_with_cleanup(descendants)  # before asyncio waits for threads that are looking at those processes

    def interrupted() -> bool:
        return bool(select.select([parent_pipe], [], [], 0)[0])  # a signal, or the parent process's death

    adopt_orphans()
    address_file = AddressFile(job_log)
    try:
        return asyncio.run(run_agent())
    finally:
        for number in options.shutdown.signals:  # asyncio has put the defaults back, which would replace the job's code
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
        self._context = AgentContext(
            options, token, job_log, parent_pipe, address_file, lock, self._on_signal, self._on_gpu_failure
        )
        self._shutdown = HostShutdown(self._context)
        self._outage = Outage(options, self._context.client, self._context.pool, self._context.failover_record)
        self._job_ended = pb.Order()  # that notice is held back, to be shown with the verdict
        self._last_signal: pb.AgentMessage | None = None
        self._failed_check: HostLeaving | None = None
        self._was_spare = False

    async def run(self) -> int:
        """Returns the exit code."""
        self._context.tasks.start(self._follow_controller())
        self._context.tasks.start(self._watch())
        try:
            end = await self._context.outcome
        except Exception as error:
            return await self._shutdown.end_alone(error)
        return await self._shutdown.end_as_ordered(end, self._job_ended)

    async def _follow_controller(self) -> None:
        context = self._context
        try:
            await joining.check_host(context)
        except HostLeaving as failure:
            if not (context.options.rendezvous.spares and await context.client.must_host_controller()):
                raise
            # It still connects once, so that the controller starts and learns of the job.
            self._failed_check = failure
            self._shutdown.is_retired = True
        self._outage.begin()
        try:
            await context.client.run(self._greeting, self._obey)
        except HostLeaving as leaving:  # the controller keeps dying, or is of another version
            if leaving.exit_code not in (1, 2) or not any(context.pool.commit_indices):
                raise
            await self._shutdown.save_and_leave(HostLeaving(RESUMABLE, str(leaving)))

    async def _watch(self) -> None:
        """Sends heartbeats and reaps orphans, until the controller has been away for too long."""
        context = self._context
        while not (leaving := self._outage.reason_to_leave(context.parent_pipe.first_signal, time.monotonic())):
            await asyncio.sleep(context.client.report_seconds)
            context.pool.tick()
            context.process_tree.reap_orphans()
        await self._shutdown.save_and_leave(leaving)

    def _greeting(self, own_address: str) -> list[pb.AgentMessage]:
        """The first messages on each connection. They hold all that a new controller must know."""
        context = self._context
        if context.store_port is None:
            joining.take_address(context, own_address)
        messages = [pb.AgentMessage(hello=joining.hello(context)), pb.AgentMessage(health=context.pool.health())]
        messages.append(context.failover_record.greeting())
        if self._last_signal is not None:
            messages.append(self._last_signal)
        return messages

    def _obey(self, order: pb.Order) -> bool:
        """Says whether more orders may follow."""
        context = self._context
        if self._failed_check:
            raise self._failed_check
        if context.outcome.done():
            return False
        working = set(filter(context.failover_record.is_working, context.pool.ranks))  # before this order
        context.failover_record.note_order(order)
        context.batcher.note_order(order, context.pool.ranks, working)
        match order.WhichOneof("body"):
            case "membership" | "membership_change":
                self._note_membership(context.failover_record.membership)
            case "notice" if order.notice.event == JobEndedEvent.NAME:
                self._job_ended = order
            case "notice":
                context.job_log.record(order.notice, order.generation)
            case "refusal" if order.refusal.exit_code:
                raise HostLeaving(order.refusal.exit_code, order.refusal.reason)
            case "end":
                context.outcome.set_result(order.end)
                return False
            case None | "controller_state" | "refusal":
                pass
            case _ if context.placement.index is None:
                pass  # the other orders are for hosts that have ranks
            case "retire":
                context.tasks.start(self._shutdown.retire(order.retire.reason))
            case _:
                rank_orders.carry_out(context, order, working)
        return True

    def _note_membership(self, membership: pb.Membership) -> None:
        context = self._context
        context.placement.update(membership)
        context.client.hosts = membership.slot_count
        context.job_log.note_log_writer(context.placement.agent in membership.log_writers)
        if context.placement.index is None:
            self._was_spare |= bool(membership.slots)
        elif not context.pool.ranks:
            joining.take_slot(context, context.placement.index)
            context.tasks.start(joining.prepare(context, membership.fresh, self._was_spare))
        if context.options.rendezvous.multi_host:
            context.snapshots.note_membership()

    def _on_signal(self, number: int) -> None:
        """The controller decides how the job ends. If it does not answer, this host leaves by itself."""
        context = self._context
        signalled = pb.Signalled(signal=number)
        if number in context.options.shutdown.stop_signals:
            signalled.save_seconds = context.options.shutdown.save_seconds
            for rank in context.pool.ranks.values():
                rank.page.stop_requested = 1
        self._last_signal = pb.AgentMessage(signalled=signalled)
        context.client.send(self._last_signal)
        unanswered = HostLeaving(SIGNALLED + number, f"the launcher got {signal_name(number)}")
        asyncio.get_running_loop().call_later(signalled.save_seconds + CONTROLLER_SECONDS, context.fail, unanswered)

    async def _on_gpu_failure(self, reason: str) -> None:
        await self._shutdown.retire_unasked(reason)
