"""Takes a job to its end: gathers the ranks, waits for the last save, and gives the verdict."""

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import RESUMABLE
from rankguard.supervisor import events
from rankguard.supervisor.cluster.ranks import Status
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.final_save import FinalSave
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.state_source import SavedStateQuery
from rankguard.supervisor.job.pending_end import PERSIST_SECONDS, PendingEnd
from rankguard.supervisor.job.state import JobState, State
from rankguard.supervisor.policy.remedies import GiveUp
from rankguard.supervisor.policy.repair_plan import RepairPlan


class Shutdown:
    def __init__(
        self, run: JobState, processes: RankProcesses, command_queue: CommandQueue, saved_query: SavedStateQuery
    ) -> None:
        self._run = run
        self._processes = processes
        self._command_queue = command_queue
        self._saved_query = saved_query
        self._closing: FinalSave | None = None
        self._published: dict[str, pb.WrittenCheckpoint] = {}  # by agent

    @property
    def is_closing(self) -> bool:
        return self._closing is not None

    def close_again(self) -> None:
        """A host is lost, so what the agents have answered no longer holds."""
        assert self._closing
        self._closing.begin()

    def note_published(self, agent: str, written: pb.WrittenCheckpoint) -> None:
        self._published[agent] = written

    def note_persisted(self, agent: str, persisted: pb.Persisted) -> None:
        if self._closing:
            self._closing.note(agent, persisted)

    def give_up(self, why: GiveUp, culprit: Symptom) -> None:
        if "TTP" in self._run.job.modes and self._run.goodput.begun:
            self.save_and_end(PendingEnd(RESUMABLE if why.resumable else 1, why.reason, culprit))
        else:
            self.persist(PendingEnd(1, why.reason, culprit))

    def save_and_end(self, ending: PendingEnd) -> None:
        """Gathers the ranks as for a recovery, but saves their state instead."""
        run = self._run
        run.ending = ending
        if run.state is State.WORKING:
            self._processes.stop_all()
        unfit = [rank for rank in run.ranks.values() if rank.status in (Status.BOOTING, Status.EXITED)]
        self._processes.start(
            [*unfit, *([ending.culprit.rank] if ending.culprit and ending.culprit.fault.sticky else [])]
        )
        self._processes.stand_in_for_lost_hosts()

    def persist(self, ending: PendingEnd, newest: bool = False, last: RepairPlan | None = None) -> None:
        run = self._run
        if run.goodput.begun:
            run.goodput.finish(run.now)
            run.state, run.ending = State.PERSISTING, ending
            ending.deadline = min(ending.deadline, run.now + PERSIST_SECONDS)
            self._closing = FinalSave(self._saved_query, run.out, newest, run.job.schedule.final_checkpoint)
            final_snapshot = None
            if last and last.commit_index > max(
                (written.commit_index for written in self._published.values()), default=0
            ):
                final_snapshot = pb.FinalSnapshot(
                    commit_index=last.commit_index, step=last.step, transfers=last.transfers, writers=last.writers
                )
            self._closing.begin(final_snapshot)
        else:
            self.end(ending.exit_code, ending.reason, ending.culprit)

    def end_if_saved(self) -> None:
        run = self._run
        if run.state is State.PERSISTING and (closing := self._closing) and closing.advance(self._published):
            assert run.ending
            if run.hosts.vacant_slots and closing.written.commit_index and closing.written.step < run.committed_steps:
                run.out.announce(events.saved_less(closing.written.step, run.committed_steps))
            self.end(*run.ending.outcome(closing.written, closing.failed, in_time=True), run.ending.culprit)

    def end(self, exit_code: int, why: str, culprit: Symptom | None = None) -> None:
        run = self._run
        run.state = State.ENDED
        run.step_stats.announce(run.now)
        cause, save_schedule = events.cause(culprit) if culprit else "", run.watch.save_schedule
        ended = events.job_ended(exit_code, why, cause, run.goodput.share(run.now), run.ranks.values())
        end = pb.End(exit_code=exit_code, ato_counts=run.job.ato_counts)
        end.saved.CopyFrom(self._closing.written if self._closing else pb.WrittenCheckpoint())
        end.out_of_time = run.now > (run.ending or run.stop or PendingEnd(0, "")).deadline
        end.ato_counts.faults += save_schedule.faults
        end.ato_counts.steps += run.goodput.steps
        if "ATO" in run.job.modes and (interval := save_schedule.advice(end.ato_counts, run.goodput.step_seconds)):
            run.out.announce(events.advice(interval, end.ato_counts))
        run.out.announce(ended)
        self._command_queue.close(exit_code, ended.sentence)
        if culprit:
            end.verdict[:] = events.verdict(culprit, run.knows_step, run.ranks.values(), run.round.root_cause.heard)
            end.cause.CopyFrom(culprit.fault)
            end.cause_exit_code = culprit.rank.exit_code if culprit.dead else 0
        run.out.order(end=end)
