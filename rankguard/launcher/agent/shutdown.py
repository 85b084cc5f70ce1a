"""How a host's part in the job ends: on the controller's order, or alone."""

import signal
import traceback
from typing import NoReturn

from rankguard.errors import CheckpointError, UsageError
from rankguard.faults.classify import signal_name
from rankguard.launcher.agent.context import AgentContext
from rankguard.launcher.config.sources.ato_file import write_history
from rankguard.launcher.controller.stream import HostLeaving
from rankguard.launcher.logs.file_names import SCHEDULER_FILE
from rankguard.launcher.logs.job_log import printable
from rankguard.launcher.logs.verdict import give_verdict
from rankguard.launcher.workers.pool import GRACE_SECONDS
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import RESUMABLE, SIGNALLED

CONTROLLER_SECONDS = 10.0  # to act on a signal, or to tell all hosts of the end


class HostShutdown:
    def __init__(self, context: AgentContext) -> None:
        self.is_retired = False  # the job goes on without this host
        self._context = context
        self._saved_alone = False

    # Leaving. Each of these saves what it can, then raises HostLeaving, which leads to `end_alone`.

    async def retire(self, reason: str) -> NoReturn:
        """Leaves the state with the buddy, for the host that takes these ranks."""
        self.is_retired = True
        await self._context.pool.kill()
        await self._context.snapshots.flush_to_buddy()
        raise HostLeaving(RESUMABLE, f"this host is retired: {reason}")

    async def retire_unasked(self, reason: str) -> NoReturn:
        """With no buddy to keep its state, the host saves that itself."""
        if self._context.placement.buddy:
            await self.retire(reason)
        self.is_retired = self._context.options.rendezvous.multi_host
        await self.save_and_leave(HostLeaving(RESUMABLE, f"this host is retired: {reason}"))

    async def save_and_leave(self, leaving: HostLeaving) -> NoReturn:
        """For when no controller sees to the job's state."""
        context = self._context
        self._saved_alone = leaving.exit_code == RESUMABLE and bool(context.pool.ranks)
        if self._saved_alone:
            await context.pool.kill()
            await context.snapshots.save_alone()
        elif not leaving.exit_code and context.pool.supervised:
            await context.snapshots.finish_writes()
        raise leaving

    # Ending. Both return the exit code.

    async def end_as_ordered(self, end: pb.End, job_ended: pb.Order) -> int:
        context = self._context
        if end.exit_code and context.pool.supervised:
            try:
                await context.snapshots.check_not_replaced()
            except CheckpointError as error:  # its controller no longer speaks for the job
                return await self.end_alone(HostLeaving(RESUMABLE, str(error)))
        await context.client.leave()
        if end.exit_code > SIGNALLED and not end.out_of_time:  # the workers may have something to say, and to save
            number = end.exit_code - SIGNALLED
            grace = context.options.shutdown.save_seconds
            context.job_log.say(f"rankguard: passing on {signal_name(number)}; the workers have {grace:g} s to end")
            context.job_log.show_workers = True
            await self._stop_all(grace, number)
            self._give_verdict(end, job_ended)
        else:
            self._give_verdict(end, job_ended)
            await self._stop_all(context.options.shutdown.grace(GRACE_SECONDS))
        await context.controller_process.ended(CONTROLLER_SECONDS)
        return end.exit_code

    async def end_alone(self, error: Exception) -> int:
        context = self._context
        job_log = context.job_log
        job_log.show_workers = False
        reason = str(error)
        if isinstance(error, HostLeaving):
            code = error.exit_code
        elif isinstance(error, UsageError):
            code = 2
        else:
            code = 1
            reason = f"rankguard's agent failed: {error!r}"
            job_log.scheduler_log.write("".join(traceback.format_exception(error)).encode())
        context.tasks.cancel()
        await context.client.leave(f"has left: {printable(reason)}")
        job_log.job_ended(code, reason, only_here=context.options.rendezvous.multi_host)
        if code == 1:
            job_log.say(f"  log:     {job_log.folder / SCHEDULER_FILE}")
        elif self._saved_alone and (saved := self._how_to_resume(pb.End(exit_code=code))):
            job_log.say(f"  saved:   {saved}")
        await self._stop_all(context.options.shutdown.grace(GRACE_SECONDS))
        if self.is_retired and context.controller_process.runs:
            await self._stay_for_controller()
        return code

    async def _stop_all(self, grace: float, number: int = signal.SIGTERM) -> None:
        context = self._context
        context.address_file.withdraw()
        context.tasks.cancel()
        if context.store_port and context.options.rendezvous.multi_host:
            context.snapshots.close()
        await context.pool.end(lambda: 0.0 if context.parent_pipe.must_end_now else grace, number)

    async def _stay_for_controller(self) -> None:
        context = self._context
        controller = context.controller_process
        pipe = context.parent_pipe
        context.job_log.say("rankguard: this host runs the controller, so it stays until the job ends")
        while controller.runs and not (pipe.first_signal or pipe.must_end_now):
            await controller.ended(context.client.report_seconds)
        if pipe.first_signal in context.options.shutdown.stop_signals:  # the other hosts need it for their last save
            await controller.ended(context.options.shutdown.save_seconds)

    def _give_verdict(self, end: pb.End, job_ended: pb.Order) -> None:
        context = self._context
        if not end.exit_code:
            self._warn_of_unused_options()
        history_file = context.options.protection.history_file
        if history_file and context.pool.supervised and context.job_log.is_log_writer:
            write_history(history_file, end.ato_counts, context.job_log.warn)
        give_verdict(context.job_log, job_ended, end, self._how_to_resume(end))

    def _warn_of_unused_options(self) -> None:
        pool = self._context.pool
        warn = self._context.job_log.warn
        for rank in pool.ranks.values():
            for left in rank.injections:
                warn(f"--inject {left.kind}:{left.rank}:{left.step} never occurred: no such step ran")
        asked_for = self._context.options.protection.asked_for
        if asked_for and pool.ranks and not pool.supervised:
            warn(f"{asked_for} had no effect: the task called no resilient function")

    def _how_to_resume(self, end: pb.End) -> str:
        context = self._context
        has_run = context.pool.supervised and context.placement.membership.job and end.exit_code != 2
        return context.snapshots.checkpoint_writer.how_to_resume(end) if has_run else ""
