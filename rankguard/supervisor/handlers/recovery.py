"""Drives a recovery, from the order to stop until training goes on. The first start takes the same path."""

from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import notices
from rankguard.supervisor.cluster.ranks import RankStatus
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.faults import FaultHandler
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.shutdown import ShutdownHandler
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.job.pending_end import WRONG_USAGE
from rankguard.supervisor.job.state_machine import BEFORE_GROUP, JobState, JobTrigger
from rankguard.supervisor.policy.repair_plan import RepairPlan

_NOTICEABLE_SECONDS = 1.0  # health reports lag, so a shorter stay outside the loops proves nothing


class RecoveryHandler:
    def __init__(
        self,
        job: JobContext,
        processes: RankProcesses,
        shutdown: ShutdownHandler,
        faults: FaultHandler,
        queue: CommandQueue,
        source: StateSource,
    ) -> None:
        self._job = job
        self._processes = processes
        self._shutdown = shutdown
        self._faults = faults
        self._queue = queue
        self._source = source
        self._plan = RepairPlan()
        self._left_loops_at: float | None = None
        self._seconds_outside_loops = 0.0  # since then, until the fault if there is one

    def advance(self) -> None:
        """A whole recovery. It runs after every message, and goes as far as the ranks' reports allow."""
        job = self._job
        # Stop. FaultHandler has ordered it, and has started new processes for the ranks that died.
        if job.state in BEFORE_GROUP and not job.round.unhalted:
            self._faults.blame_a_suspect()
        if job.state in (JobState.STOPPING, JobState.STOPPING_TO_SAVE) and not job.round.unhalted:
            self._resolve_vote()
        # Clean. Each rank ends it with a report of the state that it holds.
        if job.state is JobState.COLLECTING_REPORTS and job.round.all_ready:
            job.fire(JobTrigger.ALL_READY)
        # Choose the source of state, and replace the processes that cannot go back to it.
        if job.state is JobState.CHOOSING_SOURCE and (plan := self._choose_source()):
            if job.trained and (ahead := self._source.too_far_ahead(job.ranks.values(), plan)):
                self._processes.start(ahead)
            else:
                self._order_new_group(plan)
        self._time_stop_and_clean()
        # Rebuild the group, repair and resume. The ranks do these on that one order, and report each.
        if job.state is JobState.REBUILDING_GROUP and self._close_stage(pb.REBUILD_GROUP):
            self._note_group_formed()
        if job.state is JobState.REPAIRING and self._close_stage(pb.REPAIR):
            job.fire(JobTrigger.ALL_REPAIRED)
        if job.state is JobState.RESUMING and self._close_stage(pb.RESUME):
            self._note_resumed()
        self._time_work_outside_loops()

    def _resolve_vote(self) -> None:
        """The fault may have split a commit vote. If any rank saw it pass, every rank that voted runs its update."""
        job = self._job
        job.fire(JobTrigger.ALL_HALTED)
        job.outbox.order(resolve_vote=pb.ResolveVote(passed=job.round.passed, incident=job.incident))

    def _choose_source(self) -> RepairPlan | None:
        """None while the agents look for saved state, or if the job cannot start."""
        job = self._job
        if self._source.awaits_answers:
            return None
        plan = self._source.plan(job.ranks.values(), job.culprit_ranks())
        if plan and (problem := self._source.problem):
            if not job.training_began:
                flag = "--resume_from" if job.spec.resume_from else "--checkpoint_dir"
                self._shutdown.end(WRONG_USAGE, f"{flag}: {problem}")
                return None
            job.outbox.announce(notices.warning(problem))
        return plan

    def _order_new_group(self, plan: RepairPlan) -> None:
        job = self._job
        job.fire(JobTrigger.SOURCE_CHOSEN)
        job.trained = plan.commit_index > 0
        self._plan = plan
        self._source.formed = job.generation
        for rank in job.ranks.values():
            rank.set_status(RankStatus.WORKING, job.now)
        if plan.source == "checkpoint" and not job.training_began:
            job.outbox.announce(notices.resumed_from(plan))
        if plan.outvoted:
            job.outbox.announce(notices.outvoted(plan))
        job.exactness.note_for_this_recovery(plan.inexact)
        self._queue.note_new_group(plan.step)
        store_rank = job.ranks[0]
        form = pb.FormGroup(
            peers=pb.PeerMap(
                world_size=len(job.ranks), endpoints={number: rank.endpoint for number, rank in job.ranks.items()}
            ),
            store_port=store_rank.store_port,
            store_rank=store_rank.number,
            commit_index=plan.commit_index,
            transfers=plan.transfers,
            incident=job.incident,
            skipped_steps=job.budget.skipped_steps,
            saved=plan.saved,
        )
        job.outbox.order(form=form)

    def _note_group_formed(self) -> None:
        job = self._job
        job.fire(JobTrigger.GROUP_FORMED)
        if job.has_looped or self._plan.commit_index:
            return
        # A function with no loop resumes only as it returns, which may be days later. So its recovery ends here.
        if job.incident_began is not None:
            seconds = job.now - job.incident_began
            inexact = job.exactness.end_recovery()
            job.outbox.announce(notices.recovered_before_loops(seconds, job.generation > 0, inexact))
        elif job.generation and any(not rank.ready.pristine for rank in job.ranks.values()):
            job.outbox.announce(notices.entered_again())
        job.close_incident()

    def _note_resumed(self) -> None:
        job = self._job
        job.fire(JobTrigger.ALL_RESUMED)
        plan = self._plan
        steps_lost = max(0, job.committed_steps - plan.step)
        redone = self._seconds_outside_loops
        if redone < _NOTICEABLE_SECONDS or (job.incident and job.incident.kind == FaultKind.HANG):
            redone = 0.0  # a hang's time counts as lost already, and was no work
        unprotected = job.round.unprotected and plan.step > 0
        setup_seconds = job.round.setup_seconds
        job.exactness.note_for_this_recovery(job.round.inexact)
        inexact = job.exactness.end_recovery()
        if job.incident_began is not None:
            seconds = job.now - job.incident_began
            if unprotected:
                job.outbox.announce(notices.recovered_unprotected(plan, seconds, setup_seconds, inexact))
                job.goodput.known = False
            else:
                job.outbox.announce(notices.recovered(plan, steps_lost, seconds, setup_seconds, redone, inexact))
        elif unprotected:
            job.outbox.announce(notices.resumed_unprotected(plan.step))
        elif inexact and plan.commit_index:
            job.outbox.announce(notices.resumed_inexact(plan.step, inexact))
        job.goodput.discard(redone)
        job.goodput.resume(job.now, steps_lost)
        job.committed_steps = plan.step
        job.close_incident()
        self._left_loops_at = None
        self._seconds_outside_loops = 0.0

    def _close_stage(self, stage: pb.Stage) -> bool:
        """Says whether the last rank has just finished it, and logs its time if so."""
        job = self._job
        seconds = job.round.close_stage(stage, job.now)
        if seconds is not None and job.incident_began is not None:
            job.outbox.announce(notices.stage(stage, seconds))
        return seconds is not None

    def _time_stop_and_clean(self) -> None:
        """In the log, `stop` lasts until all ranks are out of their step, and `clean` until the group is ordered."""
        job = self._job
        if job.state in (*BEFORE_GROUP, JobState.RUNNING_WITHOUT_API, JobState.REBUILDING_GROUP):
            self._close_stage(pb.STOP)
        if job.state is JobState.REBUILDING_GROUP:
            self._close_stage(pb.CLEAN)

    def _time_work_outside_loops(self) -> None:
        """Nothing is committed there, so the next recovery does that work again."""
        job = self._job
        if not job.has_group or job.incident_began is not None:
            return
        rank = job.ranks[0]
        if not job.training_began or rank.health.warm_steps >= 0 or rank.health.generation != job.generation:
            self._left_loops_at = None
        elif self._left_loops_at is None:
            self._left_loops_at = job.now
        self._seconds_outside_loops = 0.0 if self._left_loops_at is None else rank.health_at - self._left_loops_at
