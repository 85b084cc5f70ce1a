"""Takes down what agents and workers say about their ranks."""

from collections.abc import Iterable

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import events
from rankguard.supervisor.cluster.ranks import Rank, Status
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.handlers.command_queue import Desk
from rankguard.supervisor.handlers.faults import Triage
from rankguard.supervisor.handlers.processes import Crew
from rankguard.supervisor.handlers.shutdown import Finale
from rankguard.supervisor.handlers.state_source import Sourcing
from rankguard.supervisor.job.pending_end import Ending
from rankguard.supervisor.job.state import Run, State


class Reports:
    def __init__(self, run: Run, crew: Crew, finale: Finale, triage: Triage, desk: Desk, sourcing: Sourcing) -> None:
        self._run = run
        self._crew = crew
        self._finale = finale
        self._triage = triage
        self._desk = desk
        self._sourcing = sourcing
        self._advice_given: set[str] = set()

    def note_health(self, healths: Iterable[pb.Health]) -> None:
        run = self._run
        for health in healths:
            if not run.ranks[health.rank].looked:  # the steps since the last memo went to the last controller
                run.committed_steps = max(run.committed_steps, health.step * run.begun)
            run.ranks[health.rank].note_health(health, run.now)
            run.budget.note_mark(health.mark)
            if health.phase not in (pb.SETUP, pb.RECOVERY):  # the report of that may have gone to the last controller
                self._sourcing.note_resumed(health.generation)
            if health.steps and (new := health.steps[-1].step + 1 - run.committed_steps) > 0:
                run.committed_steps += new
                run.goodput.steps += min(new, len(health.steps))
                run.pace.note(health.steps[-new:], run.now)

    def note_sightings(self, sightings: Iterable[pb.Sighting]) -> None:
        run = self._run
        for sighting in sightings:
            if run.ranks[sighting.rank].status in (Status.BOOTING, Status.WORKING):
                run.ranks[sighting.rank].note_sighting(sighting, run.now)
        if run.out.looking:
            return
        if self._triage.inquest:
            self._triage.pursue(self._triage.inquest)
        elif run.state is State.GATHERING:
            self._triage.await_arrivals()
        elif run.state is State.WORKING:
            for symptom in run.watch.after_look(run.ranks.values()):
                run.goodput.halt(max(rank.moved for rank in run.ranks.values()))  # no step was made since
                self._triage.note_symptom(symptom)

    def note_stored(self, stored: pb.Stored, sender: str) -> None:
        if stored.on_disk and not stored.error:
            written = pb.Written(mark=stored.mark, step=stored.step, path=stored.path, destination=stored.destination)
            self._finale.note_published(sender, written)
        self._run.watch.timetable.note_stored(stored)
        if stored.on_disk or not stored.error:
            self._run.annals.note_stored(stored, self._run.now)
        self._desk.note_stored(stored)
        if not stored.error:
            self._run.budget.note_good_snapshot(stored.mark)

    def note_report(self, rank: Rank, report: pb.Report) -> None:
        run = self._run
        body = report.WhichOneof("body")
        if rank.status is Status.ABSENT or (rank.status is Status.ORDERED and body != "started"):
            return
        if rank.status is Status.VACANT and not (body == "halted" or report.ready.stand_in):
            return
        if report.reached.stage == pb.RESUME:
            self._sourcing.note_resumed(report.generation)
        # These are about the process, so they hold whatever its generation.
        if body == "started":
            rank.become(Status.BOOTING, run.now)
            run.note_halted(rank, report.started.passed)
            run.out.announce(events.worker_started(rank, report.started.pid))
            if run.ending:
                self._crew.start([rank])
        elif body == "exited":
            self._note_exit(rank, report.exited)
        elif body == "fault":
            self._triage.note_symptom(Symptom(rank, report.fault))
        elif body == "advice" and report.advice.text not in self._advice_given:
            self._advice_given.add(report.advice.text)
            run.out.announce(events.warning(report.advice.text, rank=rank.number))
        elif report.generation == run.generation:
            self._note_progress(rank, report)

    def _note_progress(self, rank: Rank, report: pb.Report) -> None:
        run = self._run
        match report.WhichOneof("body"):
            case "halted":
                run.note_halted(rank, report.halted.passed)
            case "stuck" if rank.status is Status.STOPPING and report.stuck.as_planned:
                self._crew.start([rank])
            case "stuck" if rank.status is Status.STOPPING:
                self._crew.replace_bystander(rank, "did not come out of its step in time")
            case "ready" if self._triage.inquest:  # a rank failed before the job was known to use the API
                self._triage.conclude()
            case "spoilt" if run.state is State.PERSISTING and run.ending and not run.ending.exit_code:
                run.ending = Ending(1, "the last state is bad", Symptom(rank, report.spoilt))
            case "spoilt" if run.state in (State.WORKING, State.RELEASED):
                self._triage.note_symptom(Symptom(rank, report.spoilt))
            case "paused":
                self._desk.note_paused(rank.number, report.paused)
            case "ready" if rank.status in (Status.BOOTING, Status.STOPPING, Status.VACANT):
                run.job.uses_api = True
                rank.become(Status.READY, run.now)
                rank.ready, rank.store_port = run.round.shared(report.ready), report.ready.store_port
                rank.endpoint = pb.Endpoint(address=rank.address, port=report.ready.peer_port)
                run.round.reach(rank.number, pb.CLEAN)
            case "reached" if report.reached.stage == pb.RESUME:
                run.round.resumed(report.reached.setup_seconds)
            case "reached":
                run.round.unprotected |= report.reached.unprotected
                run.round.reach(rank.number, report.reached.stage)
            case "finished":
                run.returned.add(rank.number)

    def _note_exit(self, rank: Rank, exited: pb.Exited) -> None:
        run = self._run
        never_entered = rank.status is Status.BOOTING and not run.generation
        expected = run.state is State.RELEASED or not run.job.uses_api or never_entered
        rank.become(Status.EXITED, run.now)
        rank.exit_code = exited.code
        run.exited.add(rank.number)
        for number in exited.alike:
            run.round.inquiry.heard.setdefault(number, exited.fault)
        if exited.code or not expected:
            self._triage.note_symptom(Symptom(rank, exited.fault, dead=True))
        run.note_halted(rank, exited.passed)
