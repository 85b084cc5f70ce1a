"""Acts on a fault: stops the ranks, names the culprit, and applies the remedy or gives up."""

from rankguard.faults.error_patterns import DIFFERENT_COLLECTIVES
from rankguard.faults.kinds import FaultKind
from rankguard.supervisor import notices
from rankguard.supervisor.cluster.ranks import RankStatus
from rankguard.supervisor.detect.culprit_search import CulpritSearch
from rankguard.supervisor.detect.left_loop import LoopSplit
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.detect.startup_wait import Reminder
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.shutdown import ShutdownHandler
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.job.state_machine import JobState, JobTrigger
from rankguard.supervisor.policy.remedies import GiveUp, Remedy, remedy_for

AFTER_RELEASE = GiveUp("a rank failed after the resilient function had returned")


class FaultHandler:
    def __init__(
        self, job: JobContext, processes: RankProcesses, shutdown: ShutdownHandler, source: StateSource
    ) -> None:
        self._job = job
        self._processes = processes
        self._shutdown = shutdown
        self._source = source
        self._search: CulpritSearch | None = None

    @property
    def is_searching(self) -> bool:
        """For the culprit of a script without the API."""
        return self._search is not None

    def note_symptom(self, symptom: Symptom) -> None:
        job = self._job
        if job.state is JobState.ENDED:  # by another fault that was found at the same moment
            return
        if job.requested_stop and not job.is_ending:
            # The signal that stops the job has reached a loader's worker, say.
            self._shutdown.save_and_end(job.requested_stop)
        if symptom.fault.hint == DIFFERENT_COLLECTIVES and not job.pending_end:
            split = LoopSplit.after_fault(job.ranks.values())
            if split and not split.handling_errors:  # a collective after the loop has met one of a step
                self._begin_recovery(split.symptom())
        if job.pending_end:
            self._note_while_ending(symptom)
        else:
            self._begin_recovery(symptom)

    def blame_a_suspect(self) -> None:
        """Once all ranks are heard from, if all that they saw may have had its cause elsewhere."""
        if not self._job.pending_end and (symptom := self._job.round.root_cause.conclude()):
            self._blame(symptom, replaced=symptom.needs_new_process)

    def continue_search(self) -> None:
        job = self._job
        search = self._search
        assert search
        if symptom := search.culprit(job.ranks.values(), job.round.root_cause.first_faults):
            self._blame(symptom)
        elif search.is_over(job.ranks.values(), job.now):
            self.blame_a_suspect()
        elif not job.outbox.probing and search.claim_probe(job.now):
            job.outbox.probe(all_stacks=search.first.fault.timed_out)

    def check_startup(self) -> None:
        """Looks for a rank that keeps the others from forming their group."""
        job = self._job
        if job.pending_end:
            return
        ranks = job.ranks.values()
        match job.startup_wait.check(ranks, job.now):
            case Symptom() as symptom:
                self._blame(symptom)
                return
            case Reminder(text, rank):
                job.outbox.announce(notices.warning(text, rank=rank))
        some_ready = any(rank.status is RankStatus.READY for rank in ranks)
        if not (job.spec.dry_run or job.outbox.probing) and job.startup_wait.claim_probe(ranks, job.now):
            job.outbox.probe(all_stacks=some_ready or bool(job.exited))
        if job.startup_wait.complete and not (job.generation or some_ready):
            job.set_uses_api(False)  # the script names the API, but has formed a group of its own

    def _note_while_ending(self, symptom: Symptom) -> None:
        job = self._job
        job.round.root_cause.first_faults.setdefault(symptom.rank.number, symptom.fault)
        if symptom.fault.bad_state and not self._source.own_state_is_bad:
            # This decides what is saved, so the user is told.
            self._source.note_bad_state()
            job.outbox.announce(notices.fault(symptom, knows_step=True, fatal=False))
        if symptom.needs_new_process:
            self._processes.start([symptom.rank])

    def _begin_recovery(self, symptom: Symptom) -> None:
        """Or adds the symptom to the one that is under way."""
        job = self._job
        if symptom.fault.mistake_at_start and not job.training_began:
            symptom.fault.kind = FaultKind.USER
            symptom.fault.final = True
        opens_round = job.has_group or job.incident_began is None
        if job.incident_began is None:
            job.incident_began = job.now
        if job.has_group:
            self._processes.stop_all(JobTrigger.FAULT)
        elif opens_round:
            job.round.restart_clock(job.now)
        root_cause = job.round.root_cause
        if job.spec.uses_api and (opens_round or root_cause.is_repeat(symptom)):
            job.round.out_of_budget = job.budget.spend(job.max_restarts)
        if root_cause.accuse(symptom):
            self._blame(symptom)
        elif not job.spec.uses_api:
            self._search = self._search or CulpritSearch(symptom, job.now)
        elif job.waits_for_ranks and symptom.needs_new_process:
            self._processes.start([symptom.rank])

    def _blame(self, symptom: Symptom, replaced: bool = False) -> None:
        """`replaced` says that the rank got a new process while it was only a suspect."""
        job = self._job
        job.incident = symptom.incident()
        self._search = None
        remedy = self._remedy_for(symptom)
        notice = notices.fault(symptom, job.knows_step, fatal=isinstance(remedy, GiveUp))
        job.outbox.order(notice=notice, generation=job.round.failed_generation)
        job.periodic_checks.save_schedule.faults += 1
        if symptom.fault.kind == FaultKind.DEVICE:
            job.device_faults.append(symptom.rank.number)
        if symptom.fault.bad_state or remedy is Remedy.ROLL_BACK:
            self._source.note_bad_state()
        if symptom.fault.error_type == "Spike":
            job.outbox.announce(notices.spike(symptom))
        if isinstance(remedy, GiveUp):
            if job.state is not JobState.RELEASED:  # there the other ranks get time to exit
                self._shutdown.give_up(remedy, symptom)
        elif remedy is Remedy.SKIP:
            job.budget.skipped_steps.append(symptom.fault.step)
            job.outbox.announce(notices.batch_skipped(symptom.fault.step))
        elif not job.spec.uses_api:
            self._processes.restart_script()
        elif remedy is Remedy.RESTART_ALL:
            self._processes.start(job.ranks.values())
        elif remedy is Remedy.REPLACE and not replaced:
            self._processes.start([symptom.rank])

    def _remedy_for(self, symptom: Symptom) -> Remedy | GiveUp:
        job = self._job
        if job.state is JobState.RELEASED:
            return AFTER_RELEASE
        if symptom.fault.kind == FaultKind.HOST and not (job.training_began or job.startup_wait.complete):
            return Remedy.REPLACE  # nothing has run yet, so this is only a late arrival
        if not job.spec.uses_api:
            out_of_budget = job.budget.spend(job.max_restarts)
            if symptom.why_final:
                return GiveUp(symptom.why_final)
            return out_of_budget or Remedy.RESTART_ALL
        remedy = remedy_for(symptom, job.spec.modes)
        if isinstance(remedy, Remedy):
            remedy = job.budget.escalate(symptom, remedy, job.spec, job.max_restarts)
        if isinstance(remedy, GiveUp):
            return remedy
        return job.round.out_of_budget or remedy
