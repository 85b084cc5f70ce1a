"""What becomes of the ranks of a host that is lost, until another takes them or the wait is over."""

from rankguard.faults.kinds import FaultKind
from rankguard.faults.phrases import rank_list
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.hosts import Host, Slot
from rankguard.supervisor.cluster.ranks import Status
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.handlers.faults import FaultHandler
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.shutdown import Shutdown
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.state import JobState, State
from rankguard.supervisor.policy.remedies import GiveUp


class HostReplacement:
    def __init__(
        self,
        run: JobState,
        processes: RankProcesses,
        shutdown: Shutdown,
        fault_handler: FaultHandler,
        state_source: StateSource,
    ) -> None:
        self._run = run
        self._processes = processes
        self._shutdown = shutdown
        self._fault_handler = fault_handler
        self._state_source = state_source
        self._first_lost: dict[int, tuple[float | None, Host]] = {}  # by slot, with the start of that incident

    def note_assigned(self, slot: Slot) -> None:
        run = self._run
        for rank in run.ranks_on(slot):
            rank.move_to(slot.host.hello)
            rank.become(Status.VACANT, run.now)
        self._state_source.forget_answers()
        if run.job.uses_api:
            self._processes.start(run.ranks_on(slot))
        elif not run.hosts.vacant_slots:
            self._processes.start(run.ranks.values())

    def note_lost(self, slot: Slot, why: str) -> None:
        run = self._run
        ranks = run.ranks_on(slot)
        finished = (run.state is State.RELEASED or not run.job.uses_api) and run.exited.issuperset(slot.ranks)
        if self._shutdown.is_closing:
            self._shutdown.close_again()
        elif not (finished and not any(rank.exit_code for rank in ranks)):
            for rank in ranks:
                rank.become(Status.ABSENT, run.now)
            if not slot.host.retiring:
                self._fault_handler.note_symptom(self._loss_of(slot, slot.host, why))
                self._first_lost[slot.index] = run.incident_began, self._first_to_leave(slot)
            self.note_absent(slot)

    def note_found_vacant(self, slot: Slot) -> None:
        """By a new controller. The last one may have died after its membership, and before it had acted on the loss."""
        run = self._run
        if run.state is State.WORKING or (run.state is State.RELEASED and run.incident):
            self.note_lost(slot, "was lost before the controller was")
        elif run.state is State.RELEASED:
            self.note_absent(slot)

    def note_absent(self, slot: Slot) -> None:
        run = self._run
        for rank in run.ranks_on(slot) if run.state in (State.GATHERING, State.RELEASED) else ():
            if rank.status is not Status.VACANT or not run.ending:
                rank.become(Status.ABSENT, run.now)
                run.note_halted(rank, 0)
                run.round.fall_back(rank.number)
                (run.exited.add if run.state is State.RELEASED else run.exited.discard)(rank.number)
        if run.state is State.GATHERING:
            self._state_source.forget_answers()
            self._processes.stand_in_for_lost_hosts()

    def await_hosts(self) -> None:
        run = self._run
        for slot in () if run.is_ending else run.hosts.vacant_slots:
            overdue = slot.vacant_since is not None and 0 <= run.arrival_seconds < run.now - slot.vacant_since
            if overdue and run.ranks[slot.ranks.start].status is Status.ABSENT:
                why = f"no host took {rank_list(slot.ranks)} in {run.arrival_seconds:g} s (--cluster_time_out)"
                for rank in run.ranks_on(slot):
                    rank.move_to((host := self._first_to_leave(slot)).hello)
                return self._shutdown.give_up(
                    GiveUp(why, resumable=True), self._loss_of(slot, host, "did not come back")
                )
        return None

    def _first_to_leave(self, slot: Slot) -> Host:
        """In this incident. A spare that fails before it has trained is not what broke the job."""
        began, host = self._first_lost.get(slot.index, (None, slot.host))
        return host if began == self._run.incident_began else slot.host

    def _loss_of(self, slot: Slot, host: Host, why: str) -> Symptom:
        rank, message = self._run.ranks[slot.ranks.start], f"host {host}, with {rank_list(slot.ranks)}, {why}"
        step = max(rank.health.step, self._run.committed_steps)
        return Symptom(rank, pb.Fault(kind=FaultKind.HOST, step=step, message=message), dead=True)
