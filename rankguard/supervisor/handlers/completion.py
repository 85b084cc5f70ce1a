"""Handles a script that runs to its end: releases the ranks from the resilient function, and waits for their exits."""

from rankguard.faults.phrases import cannot_inject, cannot_resume
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import notices
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.handlers.faults import AFTER_RELEASE, FaultHandler
from rankguard.supervisor.handlers.shutdown import ShutdownHandler
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.job.pending_end import WRONG_USAGE, PendingEnd
from rankguard.supervisor.job.state_machine import JobState, JobTrigger

_EXIT_GRACE_SECONDS = 60.0  # after the function, the others may be saving the result when one rank fails


class CompletionHandler:
    def __init__(self, job: JobContext, shutdown: ShutdownHandler, faults: FaultHandler) -> None:
        self._job = job
        self._shutdown = shutdown
        self._faults = faults

    def advance(self) -> None:
        job = self._job
        if (job.spec.injects or job.spec.resume_from) and self._will_never_use_api():
            why = "the task has formed a process group of its own, so it does not use rankguard's API"
            self._shutdown.end(WRONG_USAGE, self._refusal(why))
        if job.has_group and len(job.returned) == len(job.ranks):
            self._release()
        if self._is_undecided() and job.ranks and len(job.exited) == len(job.ranks):
            self._note_all_exited()

    def check_deadline(self) -> None:
        job = self._job
        if job.incident_began is not None and job.now - job.incident_began > _EXIT_GRACE_SECONDS:
            self._fail_after_release()

    def _is_undecided(self) -> bool:
        return self._job.state is not JobState.ENDED and not self._job.pending_end

    def _will_never_use_api(self) -> bool:
        """A script that imports the API may yet destroy its own group, and call a resilient function."""
        job = self._job
        return job.state is JobState.RUNNING_WITHOUT_API and job.startup_wait.complete and not job.spec.imports_api

    def _release(self) -> None:
        job = self._job
        job.fire(JobTrigger.ALL_RETURNED)
        job.was_released = True
        job.close_incident()
        job.open_round()
        job.goodput.finish(job.now)
        if not job.has_looped:
            job.goodput.known = False
            if job.spec.named_folder:
                job.outbox.announce(notices.nothing_saved())
        job.outbox.order(release=pb.Release())

    def _note_all_exited(self) -> None:
        job = self._job
        if self._faults.is_searching:
            self._faults.continue_search()
        else:
            self._faults.blame_a_suspect()
        if job.state is JobState.RELEASED and job.incident:
            self._fail_after_release()
        elif self._is_undecided() and job.exited:  # a restart has emptied `exited`
            self._shutdown.begin_final_save(self._end_of_finished_job())

    def _fail_after_release(self) -> None:
        self._faults.blame_a_suspect()
        culprits = self._job.round.root_cause.culprits
        culprit = culprits[0] if culprits else self._inherited_culprit()
        self._shutdown.begin_final_save(PendingEnd(1, AFTER_RELEASE.reason, culprit))

    def _inherited_culprit(self) -> Symptom:
        """An earlier controller has blamed it, so its agent does not report the fault again."""
        incident = self._job.incident
        assert incident
        fault = pb.Fault(
            kind=incident.kind,
            step=incident.step,
            message=incident.message,
            bad_state=incident.bad_state,
            culprit_unknown=incident.rank < 0,
        )
        return Symptom(self._job.ranks[max(incident.rank, 0)], fault)

    def _end_of_finished_job(self) -> PendingEnd:
        job = self._job
        if (job.spec.injects or job.spec.resume_from) and not (job.was_released or job.has_looped):
            return PendingEnd(WRONG_USAGE, self._refusal("the task has ended without calling a resilient function"))
        if job.spec.injects and not job.has_looped:
            return PendingEnd(WRONG_USAGE, cannot_inject("the function has returned with no such loop"))
        return PendingEnd(0, "all ranks finished")

    def _refusal(self, why: str) -> str:
        return cannot_inject(why) if self._job.spec.injects else cannot_resume(why)
