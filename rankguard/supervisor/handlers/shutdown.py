"""Takes a job to its end: collects the ranks' state, waits for the final save, and gives the verdict."""

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import RESUMABLE
from rankguard.supervisor import notices, verdict
from rankguard.supervisor.cluster.ranks import RankStatus
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.final_save import FinalSave
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.job.pending_end import PendingEnd
from rankguard.supervisor.job.saved_state_query import SavedStateQuery
from rankguard.supervisor.job.state_machine import JobState, JobTrigger
from rankguard.supervisor.policy.remedies import GiveUp

_FINAL_SAVE_SECONDS = 3600.0


class ShutdownHandler:
    def __init__(
        self,
        job: JobContext,
        processes: RankProcesses,
        queue: CommandQueue,
        source: StateSource,
        saved_query: SavedStateQuery,
    ) -> None:
        self._job = job
        self._processes = processes
        self._queue = queue
        self._source = source
        self._saved_query = saved_query
        self._final_save: FinalSave | None = None
        self._published: dict[str, pb.WrittenCheckpoint] = {}  # by agent

    def give_up(self, why: GiveUp, culprit: Symptom) -> None:
        if "TTP" in self._job.spec.modes and self._job.training_began:
            self.save_and_end(PendingEnd(RESUMABLE if why.resumable else 1, why.reason, culprit))
        else:
            self.begin_final_save(PendingEnd(1, why.reason, culprit))

    def save_and_end(self, end: PendingEnd) -> None:
        """Stops the ranks and collects their reports as a recovery does, but then saves their state."""
        job = self._job
        if job.has_group:
            self._processes.stop_all(JobTrigger.FAULT)
        job.fire(JobTrigger.CANNOT_GO_ON)
        job.pending_end = end
        cannot_report = [rank for rank in job.ranks.values() if rank.status in (RankStatus.BOOTING, RankStatus.EXITED)]
        if end.culprit and end.culprit.fault.sticky:
            cannot_report.append(end.culprit.rank)
        self._processes.start(cannot_report)
        self._processes.ask_buddies_to_report()

    def begin_final_save(
        self, end: PendingEnd, save_newest: bool = False, from_ranks: pb.FinalSnapshot | None = None
    ) -> None:
        """A job that has not trained has nothing to save, and ends at once."""
        job = self._job
        if not job.training_began:
            self.end(end.exit_code, end.reason, end.culprit)
            return
        job.fire(JobTrigger.FINAL_SAVE)
        job.goodput.finish(job.now)
        job.pending_end = end
        end.deadline = min(end.deadline, job.now + _FINAL_SAVE_SECONDS)
        self._final_save = FinalSave(self._saved_query, job.outbox, save_newest, job.spec.schedule.final_checkpoint)
        self._final_save.begin(from_ranks)

    def restart_final_save(self) -> None:
        """A host is lost, so what the agents have answered no longer holds."""
        assert self._final_save
        self._final_save.begin()

    def note_published(self, agent: str, written: pb.WrittenCheckpoint) -> None:
        self._published[agent] = written

    def note_persisted(self, agent: str, persisted: pb.Persisted) -> None:
        if self._final_save:
            self._final_save.note(agent, persisted)

    def advance(self) -> None:
        job = self._job
        if not (end := job.pending_end):
            return
        if job.state is JobState.COLLECTING_TO_SAVE and job.round.all_ready:
            self.begin_final_save(end, save_newest=True, from_ranks=self._snapshot_from_ranks())
        if job.state is JobState.SAVING and (save := self._final_save) and save.advance(self._published):
            if job.hosts.vacant_slots and save.written.commit_index and save.written.step < job.committed_steps:
                job.outbox.announce(notices.saved_less(save.written.step, job.committed_steps))
            exit_code, reason = end.outcome(save.written, save.failed, in_time=True)
            self.end(exit_code, reason, end.culprit)

    def check_deadline(self) -> None:
        job = self._job
        if job.state is not JobState.ENDED and (end := self._overdue_end()):
            exit_code, reason = end.outcome(pb.WrittenCheckpoint(), failed=True, in_time=False)
            self.end(exit_code, reason, end.culprit)
        elif job.has_group and (stop := job.requested_stop) and stop.step_is_overdue(job.ranks.values(), job.now):
            self.save_and_end(stop)

    def end(self, exit_code: int, reason: str, culprit: Symptom | None = None) -> None:
        job = self._job
        job.fire(JobTrigger.END)
        job.step_stats.announce(job.now)
        ranks = job.ranks.values()
        goodput = job.goodput.final_share(job.now)
        ended = notices.job_ended(exit_code, reason, culprit, goodput, ranks, job.incident_history.inexact)
        order = pb.End(
            exit_code=exit_code,
            saved=self._final_save.written if self._final_save else pb.WrittenCheckpoint(),
            out_of_time=self._overdue_end() is not None,
            ato_counts=job.spec.ato_counts,
        )
        save_schedule = job.periodic_checks.save_schedule
        order.ato_counts.faults += save_schedule.faults
        order.ato_counts.steps += job.goodput.steps
        if "ATO" in job.spec.modes and (interval := save_schedule.advice(order.ato_counts, job.goodput.step_seconds)):
            job.outbox.announce(notices.advice(interval, order.ato_counts))
        job.outbox.announce(ended)
        self._queue.close(exit_code, ended.sentence)
        if culprit:
            order.verdict.extend(verdict.lines(culprit, job.knows_step, ranks, job.round.root_cause.first_faults))
            order.verdict.extend(verdict.on_version(culprit.fault, job.untested_torch))
            order.cause.CopyFrom(culprit.fault)
            order.cause_exit_code = culprit.rank.exit_code if culprit.dead else 0
        job.outbox.order(end=order)

    def _overdue_end(self) -> PendingEnd | None:
        end = self._job.pending_end or self._job.requested_stop
        return end if end and self._job.now > end.deadline else None

    def _snapshot_from_ranks(self) -> pb.FinalSnapshot | None:
        """None if they hold nothing newer than a checkpoint."""
        plan = self._source.plan_to_save(self._job.ranks.values(), self._job.culprit_ranks())
        if plan.commit_index <= max((written.commit_index for written in self._published.values()), default=0):
            return None
        return pb.FinalSnapshot(
            commit_index=plan.commit_index, step=plan.step, transfers=plan.transfers, writers=plan.writers
        )
