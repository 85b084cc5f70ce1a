"""Decides what an operator's command or a launcher's signal means for the job as it stands."""

from rankguard.faults.classify import signal_name
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import RESUMABLE
from rankguard.supervisor import events
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.shutdown import Shutdown
from rankguard.supervisor.job.pending_end import PendingEnd
from rankguard.supervisor.job.state import JobState, State


class Commands:
    def __init__(self, run: JobState, shutdown: Shutdown, command_queue: CommandQueue) -> None:
        self._run = run
        self._shutdown = shutdown
        self._command_queue = command_queue

    def obey(self, command: pb.Command) -> None:
        run = self._run
        if not run.job.uses_api:
            self._command_queue.refuse(command, "the job has not called a resilient function; a signal ends it")
        elif run.ending or run.state in (State.RELEASED, State.ENDED):
            self._command_queue.refuse(command, "the job has ended its training")
        elif command.verb == "pause" and "TSP" not in run.job.modes:
            self._command_queue.refuse(command, "a pause needs mode TSP, which is off")
        elif command.verb == "save" and not self._has_shared_folder():
            self._command_queue.refuse(command, "a save needs a --checkpoint_dir, or a --log_dir, that all hosts share")
        else:
            self._command_queue.take(command, max((rank.health.commit_index for rank in run.ranks.values()), default=0))
            if command.verb == "stop" and not (run.stop or self._could_go_on()):
                self._ask_to_stop(_on_request(), "an operator")
            else:
                run.out.announce(events.requested(command.verb, "an operator"))

    def note_signal(self, signalled: pb.Signalled) -> None:
        run = self._run
        stop = PendingEnd.for_signal(signalled, run.now)
        if not (signalled.HasField("save_seconds") and run.job.uses_api):
            self._shutdown.end(stop.code_if_unsaved, stop.reason)
        elif run.ending:
            run.ending.deadline = min(run.ending.deadline, stop.deadline)
            run.ending.clean_seconds = min(run.ending.clean_seconds, stop.clean_seconds)
        elif run.state is State.RELEASED:
            self._shutdown.persist(PendingEnd(stop.code_if_unsaved, stop.reason, deadline=stop.deadline))
        else:
            self._ask_to_stop(stop, signal_name(signalled.signal))

    def serve_commands(self) -> None:
        run = self._run
        was_paused = self._command_queue.paused_at is not None
        if self._command_queue.advance(len(run.ranks)):
            self._shutdown.persist(run.stop or _on_request(), newest=True)
        elif self._command_queue.paused_at is not None:
            run.goodput.halt(run.now)
        elif was_paused:
            run.goodput.resume(run.now)

    def stop_if_host_is_missing(self) -> None:
        """A stop waits for a recovery to end, but not for a host that may never come."""
        run = self._run
        if self._command_queue.stop_wanted and run.hosts.vacant_slots and not run.ending:
            self._shutdown.save_and_end(run.stop or _on_request())

    def _could_go_on(self) -> bool:
        """Then a stop writes an ordinary checkpoint first, and is called off if that fails."""
        return self._run.begun and not self._run.hosts.vacant_slots and self._has_shared_folder()

    def _has_shared_folder(self) -> bool:
        return self._run.job.named_folder or self._run.hosts.membership().one_log_folder

    def _ask_to_stop(self, stop: PendingEnd, by: str) -> None:
        run = self._run
        run.stop = stop
        if at_the_vote := run.goodput.begun and run.state is State.WORKING and run.incident_began is None:
            self._command_queue.stop()
        run.out.announce(events.requested("stop", by))
        if not run.goodput.begun:
            self._shutdown.end(RESUMABLE, f"{stop.reason} before any loop of the job, so nothing is saved")
        elif not at_the_vote:
            self._shutdown.save_and_end(stop)


def _on_request() -> PendingEnd:
    return PendingEnd(RESUMABLE, "stopped on request")
