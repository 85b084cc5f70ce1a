"""What becomes of the ranks of a host that is lost, until another takes them or the wait is over."""

from rankguard.faults.wording import rank_list
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.hosts import Host, Seat
from rankguard.supervisor.cluster.ranks import Status
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.handlers.faults import Triage
from rankguard.supervisor.handlers.processes import Crew
from rankguard.supervisor.handlers.shutdown import Finale
from rankguard.supervisor.handlers.state_source import Sourcing
from rankguard.supervisor.job.state import Run, State
from rankguard.supervisor.policy.remedies import GiveUp


class Vacancies:
    def __init__(self, run: Run, crew: Crew, finale: Finale, triage: Triage, sourcing: Sourcing) -> None:
        self._run = run
        self._crew = crew
        self._finale = finale
        self._triage = triage
        self._sourcing = sourcing
        self._first_lost: dict[int, tuple[float | None, Host]] = {}  # by seat, with the start of that incident

    def note_seated(self, seat: Seat) -> None:
        run = self._run
        for rank in run.ranks_on(seat):
            rank.move_to(seat.host.hello)
            rank.become(Status.VACANT, run.now)
        self._sourcing.forget_answers()
        if run.job.uses_api:
            self._crew.start(run.ranks_on(seat))
        elif not run.hosts.vacancies:
            self._crew.start(run.ranks.values())

    def note_lost(self, seat: Seat, why: str) -> None:
        run = self._run
        ranks = run.ranks_on(seat)
        finished = (run.state is State.RELEASED or not run.job.uses_api) and run.exited.issuperset(seat.ranks)
        if self._finale.is_closing:
            self._finale.close_again()
        elif not (finished and not any(rank.exit_code for rank in ranks)):
            for rank in ranks:
                rank.become(Status.ABSENT, run.now)
            if not seat.host.retiring:
                self._triage.note_symptom(self._loss_of(seat, seat.host, why))
                self._first_lost[seat.index] = run.incident_began, self._first_to_leave(seat)
            self.note_absent(seat)

    def note_found_vacant(self, seat: Seat) -> None:
        """By a new controller. The last one may have died after its roster, and before it had acted on the loss."""
        run = self._run
        if run.state is State.WORKING or (run.state is State.RELEASED and run.incident):
            self.note_lost(seat, "was lost before the controller was")
        elif run.state is State.RELEASED:
            self.note_absent(seat)

    def note_absent(self, seat: Seat) -> None:
        run = self._run
        for rank in run.ranks_on(seat) if run.state in (State.GATHERING, State.RELEASED) else ():
            if rank.status is not Status.VACANT or not run.ending:
                rank.become(Status.ABSENT, run.now)
                run.note_halted(rank, 0)
                run.round.fall_back(rank.number)
                (run.exited.add if run.state is State.RELEASED else run.exited.discard)(rank.number)
        if run.state is State.GATHERING:
            self._sourcing.forget_answers()
            self._crew.stand_in_for_lost_hosts()

    def await_hosts(self) -> None:
        run = self._run
        for seat in () if run.is_ending else run.hosts.vacancies:
            overdue = seat.vacant_since is not None and 0 <= run.arrival_seconds < run.now - seat.vacant_since
            if overdue and run.ranks[seat.ranks.start].status is Status.ABSENT:
                why = f"no host took {rank_list(seat.ranks)} in {run.arrival_seconds:g} s (--cluster_time_out)"
                for rank in run.ranks_on(seat):
                    rank.move_to((host := self._first_to_leave(seat)).hello)
                return self._finale.give_up(GiveUp(why, resumable=True), self._loss_of(seat, host, "did not come back"))
        return None

    def _first_to_leave(self, seat: Seat) -> Host:
        """In this incident. A spare that fails before it has trained is not what broke the job."""
        began, host = self._first_lost.get(seat.index, (None, seat.host))
        return host if began == self._run.incident_began else seat.host

    def _loss_of(self, seat: Seat, host: Host, why: str) -> Symptom:
        rank, message = self._run.ranks[seat.ranks.start], f"host {host}, with {rank_list(seat.ranks)}, {why}"
        step = max(rank.health.step, self._run.committed_steps)
        return Symptom(rank, pb.Fault(kind="host", step=step, message=message), dead=True)
