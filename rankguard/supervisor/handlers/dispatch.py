"""The course of a job's ranks, from their start through each recovery to the end.

It hands each message and deadline to the part whose job it is. The parts share the facts in `JobState`,
and each calls only those that are built before it.
"""

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import MANY_HOSTS, health_seconds
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.commands import Commands
from rankguard.supervisor.handlers.failover import Failover
from rankguard.supervisor.handlers.faults import FaultHandler
from rankguard.supervisor.handlers.host_replacement import HostReplacement
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.recovery import Recovery
from rankguard.supervisor.handlers.reports import Reports
from rankguard.supervisor.handlers.shutdown import Shutdown
from rankguard.supervisor.handlers.state_source import SavedStateQuery, StateSource
from rankguard.supervisor.job.state import JobState, State

FAREWELL_SECONDS = 60.0  # after the function, the others may be saving the result when one rank fails


class Dispatcher:
    def __init__(self, run: JobState) -> None:
        self._run = run
        self._watched_at = 0.0
        self._saved_query = SavedStateQuery(run.hosts, run.out)
        self._command_queue = command_queue = CommandQueue(run.out)
        state_source = StateSource(run.job, self._saved_query, run.out)
        self._processes = processes = RankProcesses(run, command_queue, state_source)
        self.shutdown = shutdown = Shutdown(run, processes, command_queue, self._saved_query)
        self._fault_handler = fault_handler = FaultHandler(run, processes, shutdown, state_source)
        self._reports = Reports(run, processes, shutdown, fault_handler, command_queue, state_source)
        self.host_replacement = HostReplacement(run, processes, shutdown, fault_handler, state_source)
        self.failover = Failover(run, processes, shutdown, command_queue, state_source)
        self.commands = Commands(run, shutdown, command_queue)
        self.progress = Recovery(run, processes, shutdown, fault_handler, self.commands, command_queue, state_source)

    @property
    def is_paused(self) -> bool:
        return self._command_queue.paused_at is not None

    def begin(self) -> None:
        """Every rank has a host."""
        self._run.gather_ranks()
        self._processes.start(self._run.ranks.values())

    def handle(self, message: pb.AgentMessage, sender: str) -> None:
        """An agent may speak only of its own ranks."""
        run = self._run

        def is_its(about: pb.Health | pb.ProbeResult | pb.Report) -> bool:
            return run.hosts.speaker(about.rank) == sender

        match message.WhichOneof("body"):
            case "health":
                self._reports.note_health(filter(is_its, message.health.ranks))
            case "report" if is_its(report := message.report):
                if run.state is not State.PERSISTING or report.HasField("bad_state"):
                    self._reports.note_report(run.ranks[report.rank], report)
            case "probe_results":
                run.out.looking.discard(sender)
                self._reports.note_probe_results(filter(is_its, message.probe_results.ranks))
            case "signalled":
                self.commands.note_signal(message.signalled)
            case "save_result":
                self._reports.note_stored(message.save_result, sender)
            case "saved_list":
                self._saved_query.note(sender, message.saved_list)
            case "persisted":
                self.shutdown.note_persisted(sender, message.persisted)

    def tick(self) -> None:
        run, now = self._run, self._run.now
        if run.state is not State.WORKING or run.step_stats.is_due(now):
            run.step_stats.announce(now)
        waited = 0.0 if run.incident_began is None else now - run.incident_began
        ending = run.ending or run.stop
        if ending and run.state is not State.ENDED and now > ending.deadline:
            self.shutdown.end(*ending.outcome(pb.WrittenCheckpoint(), failed=True, in_time=False), ending.culprit)
        elif run.state is State.WORKING and run.stop and run.stop.step_is_overdue(run.ranks.values(), now):
            self.shutdown.save_and_end(run.stop)
        elif run.state is State.WORKING:
            self._watch()
        elif run.state is State.RELEASED:
            if waited > FAREWELL_SECONDS:
                self._fault_handler.end_after_release()
        elif run.state is State.GATHERING and self._fault_handler.culprit_search:
            self._fault_handler.pursue(self._fault_handler.culprit_search)
        elif run.state is State.GATHERING:
            self._processes.chase_stoppers()
            self._fault_handler.await_arrivals()
            self.commands.stop_if_host_is_missing()
            self.host_replacement.await_hosts()

    def _watch(self) -> None:
        """It reads every rank, so in a crowd it waits until all have had time to report anew."""
        run, hosts = self._run, len(self._run.hosts.slots)
        if hosts > MANY_HOSTS and run.now - self._watched_at < health_seconds(hosts, run.job.host_seconds):
            return
        self._watched_at = run.now
        training = run.goodput.begun and run.incident_began is None and not self.is_paused
        for symptom in run.watch.tick(run.ranks.values(), run.now, training):
            self._fault_handler.note_symptom(symptom)
