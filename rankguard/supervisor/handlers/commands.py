"""Decides what an operator's command or a launcher's signal means in the job's current state."""

from rankguard.faults.classify import signal_name
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import RESUMABLE
from rankguard.supervisor import notices
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.shutdown import ShutdownHandler
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.job.pending_end import PendingEnd
from rankguard.supervisor.job.state_machine import JobState


class CommandHandler:
    def __init__(self, job: JobContext, shutdown: ShutdownHandler, queue: CommandQueue) -> None:
        self._job = job
        self._shutdown = shutdown
        self._queue = queue

    def note_command(self, command: pb.Command) -> None:
        job = self._job
        if problem := self._why_refused(command.verb):
            self._queue.refuse(command, problem)
            return
        self._queue.add(command, max((rank.health.commit_index for rank in job.ranks.values()), default=0))
        if command.verb == "stop" and not (job.requested_stop or self._could_go_on()):
            self._request_stop(_operator_stop(), "an operator")
        else:
            job.outbox.announce(notices.requested(command.verb, "an operator"))

    def note_signal(self, signalled: pb.Signalled) -> None:
        job = self._job
        stop = PendingEnd.for_signal(signalled, job.now)
        if not (signalled.HasField("save_seconds") and job.spec.uses_api):
            self._shutdown.end(stop.code_if_unsaved, stop.reason)
        elif job.pending_end:
            job.pending_end.deadline = min(job.pending_end.deadline, stop.deadline)
            job.pending_end.clean_seconds = min(job.pending_end.clean_seconds, stop.clean_seconds)
        elif job.state is JobState.RELEASED:
            self._shutdown.begin_final_save(PendingEnd(stop.code_if_unsaved, stop.reason, deadline=stop.deadline))
        else:
            self._request_stop(stop, signal_name(signalled.signal))

    def advance(self) -> None:
        job = self._job
        if not job.has_group:
            return
        was_paused = self._queue.is_paused
        if self._queue.advance(len(job.ranks)):
            self._shutdown.begin_final_save(job.requested_stop or _operator_stop(), save_newest=True)
        elif self._queue.is_paused:
            job.goodput.halt(job.now)
        elif was_paused:
            job.goodput.resume(job.now)

    def stop_if_host_is_missing(self) -> None:
        """A stop waits for a recovery to end, but not for a host that may never come."""
        job = self._job
        if self._queue.stop_wanted and job.hosts.vacant_slots and not job.is_ending:
            self._shutdown.save_and_end(job.requested_stop or _operator_stop())

    def _why_refused(self, verb: str) -> str | None:
        job = self._job
        if not job.spec.uses_api:
            return "the job has not called a resilient function; a signal ends it"
        if job.is_ending:
            return "the job has ended its training"
        if verb == "pause" and "TSP" not in job.spec.modes:
            return "a pause needs mode TSP, which is off"
        if verb == "save" and not self._has_shared_folder():
            return "a save needs a --checkpoint_dir, or a --log_dir, that all hosts share"
        return None

    def _could_go_on(self) -> bool:
        """Then a stop writes an ordinary checkpoint first, and is called off if that fails."""
        return self._job.training_began and not self._job.hosts.vacant_slots and self._has_shared_folder()

    def _has_shared_folder(self) -> bool:
        return self._job.spec.named_folder or self._job.hosts.membership().one_log_folder

    def _request_stop(self, stop: PendingEnd, by: str) -> None:
        job = self._job
        job.requested_stop = stop
        can_finish_step = job.training_began and job.has_group and job.incident_began is None
        if can_finish_step:
            self._queue.force_stop()
        job.outbox.announce(notices.requested("stop", by))
        if not job.training_began:
            self._shutdown.end(RESUMABLE, f"{stop.reason} before any loop of the job, so nothing is saved")
        elif not can_finish_step:
            self._shutdown.save_and_end(stop)


def _operator_stop() -> PendingEnd:
    return PendingEnd(RESUMABLE, "stopped on request")
