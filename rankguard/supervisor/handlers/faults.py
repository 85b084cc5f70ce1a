"""Acts on a fault: stops the ranks, names the culprit, and applies the remedy or gives up."""

from rankguard.faults.kinds import FaultKind
from rankguard.supervisor import events
from rankguard.supervisor.cluster.ranks import Status
from rankguard.supervisor.detect.culprit_search import CulpritSearch
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.detect.startup_wait import Reminder
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.shutdown import Shutdown
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.pending_end import PendingEnd
from rankguard.supervisor.job.state import JobState, State
from rankguard.supervisor.policy.remedies import GiveUp, Remedy, remedy_for

_AFTER_RELEASE = GiveUp("a rank failed after the resilient function had returned")


class FaultHandler:
    def __init__(self, run: JobState, processes: RankProcesses, shutdown: Shutdown, state_source: StateSource) -> None:
        self.culprit_search: CulpritSearch | None = None
        self._run = run
        self._processes = processes
        self._shutdown = shutdown
        self._state_source = state_source

    def note_symptom(self, symptom: Symptom) -> None:
        run = self._run
        if run.state is State.ENDED:  # by another fault that was found at the same moment
            return
        if run.stop and not run.ending and run.state is not State.RELEASED:
            self._shutdown.save_and_end(run.stop)  # the signal that stops the job has reached a loader's worker, say
        if run.ending:
            run.round.root_cause.heard.setdefault(symptom.rank.number, symptom.fault)
            if (
                symptom.fault.bad_state and not self._state_source.rolling_back
            ):  # this decides what is saved, so it is told
                self._state_source.note_bad_state()
                run.out.announce(events.fault(symptom, begun=True, fatal=False))
            self._processes.start([symptom.rank] if symptom.needs_new_process else [])
        else:
            self._look_into(symptom)

    def conclude(self) -> None:
        if not self._run.ending and (symptom := self._run.round.root_cause.conclude()):
            self._blame(symptom, replaced=symptom.needs_new_process)

    def pursue(self, culprit_search: CulpritSearch) -> None:
        run = self._run
        if symptom := culprit_search.culprit(run.ranks.values(), run.round.root_cause.heard):
            self._blame(symptom)
        elif culprit_search.is_over(run.ranks.values(), run.now):
            self.conclude()
        elif not run.out.looking and culprit_search.take_turn_to_look(run.now):
            run.out.probe(all_stacks=culprit_search.first.fault.timed_out)

    def await_arrivals(self) -> None:
        run = self._run
        if run.ending:
            return None
        ranks = run.ranks.values()
        match run.startup_wait.judge(ranks, run.now):
            case Symptom() as symptom:
                return self._blame(symptom)
            case Reminder(text, rank):
                run.out.announce(events.warning(text, rank=rank))
        some_ready = any(rank.status is Status.READY for rank in ranks)
        if not (run.job.dry_run or run.out.looking) and run.startup_wait.take_turn_to_look(ranks, run.now):
            run.out.probe(all_stacks=some_ready or bool(run.exited))
        if run.startup_wait.complete and not (run.generation or some_ready):
            run.job.uses_api = False  # the script names the API, but has formed a group of its own
        return None

    def end_after_release(self) -> None:
        self.conclude()
        self._shutdown.persist(PendingEnd(1, _AFTER_RELEASE.reason, self._run.round.root_cause.culprits[0]))

    def _look_into(self, symptom: Symptom) -> None:
        run = self._run
        if symptom.fault.mistake_at_start and not run.goodput.begun:
            symptom.fault.kind, symptom.fault.final = FaultKind.USER, True
        opens_round = run.state is State.WORKING or run.incident_began is None
        if run.incident_began is None:
            run.incident_began = run.now
        if run.state is State.WORKING:
            self._processes.stop_all()
        elif opens_round:
            run.round.restart_clock(run.now)
        root_cause = run.round.root_cause
        if run.job.uses_api and (opens_round or root_cause.is_relapse(symptom)):
            run.round.out_of_budget = run.budget.spend(run.max_restarts)
        if root_cause.accuse(symptom):
            self._blame(symptom)
        elif run.job.uses_api and run.state is State.GATHERING and symptom.needs_new_process:
            self._processes.start([symptom.rank])
        elif not run.job.uses_api and not self.culprit_search:
            self.culprit_search = CulpritSearch(symptom, run.now)

    def _blame(self, symptom: Symptom, replaced: bool = False) -> None:
        run = self._run
        run.incident, self.culprit_search = symptom.incident(), None
        remedy = self._remedy_for(symptom)
        fatal = isinstance(remedy, GiveUp)
        run.out.order(notice=events.fault(symptom, run.knows_step, fatal), generation=run.round.struck_generation)
        run.watch.save_schedule.faults += 1
        run.device_faults += [symptom.rank.number] * (symptom.fault.kind == FaultKind.DEVICE)
        if symptom.fault.bad_state or remedy is Remedy.ROLL_BACK:
            self._state_source.note_bad_state()
        if symptom.fault.error_type == "Spike":
            run.out.announce(events.spike(symptom))
        if isinstance(remedy, GiveUp):
            if run.state is not State.RELEASED:
                self._shutdown.give_up(remedy, symptom)
        elif remedy is Remedy.SKIP:
            run.budget.skipped_steps.append(symptom.fault.step)
            run.out.announce(events.batch_skipped(symptom.fault.step))
        elif not run.job.uses_api:
            self._processes.restart_whole()
        elif remedy is Remedy.RESTART_ALL:
            self._processes.start(run.ranks.values())
        elif remedy is Remedy.REPLACE and not replaced:
            self._processes.start([symptom.rank])

    def _remedy_for(self, symptom: Symptom) -> Remedy | GiveUp:
        run = self._run
        if run.state is State.RELEASED:
            return _AFTER_RELEASE
        if symptom.fault.kind == FaultKind.HOST and not (run.begun or run.startup_wait.complete):
            return Remedy.REPLACE  # nothing has run yet, so this is only a late arrival
        if not run.job.uses_api:
            spent = run.budget.spend(run.max_restarts)
            return GiveUp(symptom.why_final) if symptom.why_final else spent or Remedy.RESTART_ALL
        remedy = remedy_for(symptom, run.job.modes)
        if isinstance(remedy, Remedy):
            remedy = run.budget.escalate(symptom, remedy, run.job, run.max_restarts)
        return remedy if isinstance(remedy, GiveUp) else run.round.out_of_budget or remedy
