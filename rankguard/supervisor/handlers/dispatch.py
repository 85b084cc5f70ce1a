"""The course of a job's ranks, from their start through each recovery to the end.

It hands each message and deadline to the part whose job it is. The parts share the facts in `Run`,
and each calls only those that are built before it.
"""

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import CROWD, health_seconds
from rankguard.supervisor.handlers.command_queue import Desk
from rankguard.supervisor.handlers.commands import Commands
from rankguard.supervisor.handlers.failover import Succession
from rankguard.supervisor.handlers.faults import Triage
from rankguard.supervisor.handlers.host_replacement import Vacancies
from rankguard.supervisor.handlers.processes import Crew
from rankguard.supervisor.handlers.recovery import Progress
from rankguard.supervisor.handlers.reports import Reports
from rankguard.supervisor.handlers.shutdown import Finale
from rankguard.supervisor.handlers.state_source import Recalling, Sourcing
from rankguard.supervisor.job.state import Run, State

FAREWELL_SECONDS = 60.0  # after the function, the others may be saving the result when one rank fails


class Course:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._watched_at = 0.0
        self._recalling = Recalling(run.hosts, run.out)
        self._desk = desk = Desk(run.out)
        sourcing = Sourcing(run.job, self._recalling, run.out)
        self._crew = crew = Crew(run, desk, sourcing)
        self.finale = finale = Finale(run, crew, desk, self._recalling)
        self._triage = triage = Triage(run, crew, finale, sourcing)
        self._reports = Reports(run, crew, finale, triage, desk, sourcing)
        self.vacancies = Vacancies(run, crew, finale, triage, sourcing)
        self.succession = Succession(run, crew, finale, desk, sourcing)
        self.commands = Commands(run, finale, desk)
        self.progress = Progress(run, crew, finale, triage, self.commands, desk, sourcing)

    @property
    def is_paused(self) -> bool:
        return self._desk.paused_at is not None

    def begin(self) -> None:
        """Every rank has a host."""
        self._run.gather_ranks()
        self._crew.start(self._run.ranks.values())

    def handle(self, message: pb.AgentMessage, sender: str) -> None:
        """An agent may speak only of its own ranks."""
        run = self._run

        def is_its(about: pb.Health | pb.Sighting | pb.Report) -> bool:
            return run.hosts.speaker(about.rank) == sender

        match message.WhichOneof("body"):
            case "health":
                self._reports.note_health(filter(is_its, message.health.ranks))
            case "report" if is_its(report := message.report):
                if run.state is not State.PERSISTING or report.HasField("spoilt"):
                    self._reports.note_report(run.ranks[report.rank], report)
            case "sightings":
                run.out.looking.discard(sender)
                self._reports.note_sightings(filter(is_its, message.sightings.ranks))
            case "signalled":
                self.commands.note_signal(message.signalled)
            case "stored":
                self._reports.note_stored(message.stored, sender)
            case "recalled":
                self._recalling.note(sender, message.recalled)
            case "persisted":
                self.finale.note_persisted(sender, message.persisted)

    def tick(self) -> None:
        run, now = self._run, self._run.now
        if run.state is not State.WORKING or run.pace.is_due(now):
            run.pace.announce(now)
        waited = 0.0 if run.incident_began is None else now - run.incident_began
        ending = run.ending or run.stop
        if ending and run.state is not State.ENDED and now > ending.deadline:
            self.finale.end(*ending.outcome(pb.Written(), failed=True, in_time=False), ending.culprit)
        elif run.state is State.WORKING and run.stop and run.stop.step_is_overdue(run.ranks.values(), now):
            self.finale.save_and_end(run.stop)
        elif run.state is State.WORKING:
            self._watch()
        elif run.state is State.RELEASED:
            if waited > FAREWELL_SECONDS:
                self._triage.end_after_release()
        elif run.state is State.GATHERING and self._triage.inquest:
            self._triage.pursue(self._triage.inquest)
        elif run.state is State.GATHERING:
            self._crew.chase_stoppers()
            self._triage.await_arrivals()
            self.commands.stop_if_host_is_missing()
            self.vacancies.await_hosts()

    def _watch(self) -> None:
        """It reads every rank, so in a crowd it waits until all have had time to report anew."""
        run, hosts = self._run, len(self._run.hosts.seats)
        if hosts > CROWD and run.now - self._watched_at < health_seconds(hosts, run.job.host_seconds):
            return
        self._watched_at = run.now
        training = run.goodput.begun and run.incident_began is None and not self.is_paused
        for symptom in run.watch.tick(run.ranks.values(), run.now, training):
            self._triage.note_symptom(symptom)
