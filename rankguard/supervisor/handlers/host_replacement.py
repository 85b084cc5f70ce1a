"""What becomes of the ranks of a host that is lost, until another takes them or the wait is over."""

from rankguard.faults.kinds import FaultKind
from rankguard.faults.phrases import rank_list
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.hosts import Host, Slot
from rankguard.supervisor.cluster.ranks import RankStatus
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.handlers.faults import FaultHandler
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.shutdown import ShutdownHandler
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.job.state_machine import JobState
from rankguard.supervisor.policy.remedies import GiveUp


class HostReplacement:
    def __init__(
        self,
        job: JobContext,
        processes: RankProcesses,
        shutdown: ShutdownHandler,
        faults: FaultHandler,
        source: StateSource,
    ) -> None:
        self._job = job
        self._processes = processes
        self._shutdown = shutdown
        self._faults = faults
        self._source = source
        self._first_lost: dict[int, tuple[float | None, Host]] = {}  # by slot, with the start of that incident

    def note_assigned(self, slot: Slot) -> None:
        job = self._job
        for rank in job.ranks_on(slot):
            rank.move_to(slot.host.hello)
            rank.set_status(RankStatus.NO_PROCESS, job.now)
        self._source.forget_answers()
        if job.spec.uses_api:
            self._processes.start(job.ranks_on(slot))
        elif not job.hosts.vacant_slots:
            self._processes.start(job.ranks.values())

    def note_lost(self, slot: Slot, why: str) -> None:
        job = self._job
        if job.state is JobState.SAVING:
            self._shutdown.restart_final_save()
            return
        if self._has_finished(slot):
            return
        for rank in job.ranks_on(slot):
            rank.set_status(RankStatus.NO_HOST, job.now)
        if not slot.host.retiring:
            self._faults.note_symptom(self._symptom(slot, slot.host, why))
            self._first_lost[slot.index] = job.incident_began, self._first_to_leave(slot)
        self.write_off_ranks(slot)

    def note_found_vacant(self, slot: Slot) -> None:
        """By a new controller. The last one may have died after it told of the loss, and before it acted on it."""
        job = self._job
        if job.has_group or (job.state is JobState.RELEASED and job.incident):
            self.note_lost(slot, "was lost before the controller was")
        elif job.state is JobState.RELEASED:
            self.write_off_ranks(slot)

    def write_off_ranks(self, slot: Slot) -> None:
        """The job no longer waits for these processes."""
        job = self._job
        is_released = job.state is JobState.RELEASED
        if not (job.waits_for_ranks or is_released):
            return
        for rank in job.ranks_on(slot):
            if rank.status is RankStatus.NO_PROCESS and job.pending_end:
                continue  # the buddy is about to report for it
            rank.set_status(RankStatus.NO_HOST, job.now)
            job.note_halted(rank, 0)
            job.note_process_gone(rank)
            if is_released:
                job.exited.add(rank.number)
            else:
                job.exited.discard(rank.number)
        if not is_released:
            self._source.forget_answers()
            self._processes.ask_buddies_to_report()

    def check_deadline(self) -> None:
        job = self._job
        if job.is_ending:
            return
        for slot in job.hosts.vacant_slots:
            overdue = slot.vacant_since is not None and 0 <= job.arrival_seconds < job.now - slot.vacant_since
            if overdue and job.ranks[slot.ranks.start].status is RankStatus.NO_HOST:
                self._give_up_on(slot)
                return

    def _give_up_on(self, slot: Slot) -> None:
        job = self._job
        host = self._first_to_leave(slot)
        for rank in job.ranks_on(slot):
            rank.move_to(host.hello)
        why = f"no host took {rank_list(slot.ranks)} in {job.arrival_seconds:g} s (--cluster_time_out)"
        self._shutdown.give_up(GiveUp(why, resumable=True), self._symptom(slot, host, "did not come back"))

    def _has_finished(self, slot: Slot) -> bool:
        job = self._job
        may_exit = job.state in (JobState.RELEASED, JobState.RUNNING_WITHOUT_API)
        return may_exit and all(rank.number in job.exited and not rank.exit_code for rank in job.ranks_on(slot))

    def _first_to_leave(self, slot: Slot) -> Host:
        """In this incident. A spare that fails before it has trained is not what broke the job."""
        began, host = self._first_lost.get(slot.index, (None, slot.host))
        return host if began == self._job.incident_began else slot.host

    def _symptom(self, slot: Slot, host: Host, why: str) -> Symptom:
        rank = self._job.ranks[slot.ranks.start]
        step = max(rank.health.step, self._job.committed_steps)
        message = f"host {host}, with {rank_list(slot.ranks)}, {why}"
        return Symptom(rank, pb.Fault(kind=FaultKind.HOST, step=step, message=message), dead=True)
