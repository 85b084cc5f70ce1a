"""Moves the job on once all ranks have done their part: settles, forms the group, resumes and releases."""

from rankguard.faults.kinds import FaultKind
from rankguard.faults.phrases import cannot_inject
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import events
from rankguard.supervisor.cluster.ranks import Status
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.commands import Commands
from rankguard.supervisor.handlers.faults import FaultHandler
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.shutdown import Shutdown
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.pending_end import PendingEnd
from rankguard.supervisor.job.recovery_round import RecoveryRound
from rankguard.supervisor.job.state import JobState, State
from rankguard.supervisor.policy.repair_plan import RepairPlan

_WRONG_USAGE = 2
_NOTICEABLE_SECONDS = 1.0  # health reports lag, so a shorter stay outside the loops proves nothing


class Recovery:
    def __init__(
        self,
        run: JobState,
        processes: RankProcesses,
        shutdown: Shutdown,
        fault_handler: FaultHandler,
        commands: Commands,
        command_queue: CommandQueue,
        state_source: StateSource,
    ) -> None:
        self._run = run
        self._processes = processes
        self._shutdown = shutdown
        self._fault_handler = fault_handler
        self._commands = commands
        self._command_queue = command_queue
        self._state_source = state_source
        self._plan = RepairPlan()
        self._left_loops_at: float | None = None
        self._seconds_outside_loops = 0.0  # since then, until the fault if one has struck

    def advance(self) -> None:
        run, round_ = self._run, self._run.round
        if run.state is State.GATHERING and run.job.uses_api and not round_.unhalted:
            self._fault_handler.conclude()
            if run.state is State.GATHERING and not round_.settled:
                round_.settled = True
                if run.generation:
                    run.out.order(resolve_vote=pb.ResolveVote(passed=round_.passed, incident=run.incident))
        if run.state is State.GATHERING and round_.all_ready():
            self._form()
        if run.state in (State.GATHERING, State.WORKING) and not run.ending:
            for stage, seconds in round_.finished_stages(run.now, formed=run.state is State.WORKING):
                self._stage_finished(stage, seconds)
        if run.state is State.WORKING:
            self._commands.serve_commands()
            self._time_work_outside_loops()
        if run.state is State.GATHERING and run.job.injects and self._forms_its_own_group():
            why = "the task has formed a process group of its own, so it does not use rankguard's API"
            self._shutdown.end(_WRONG_USAGE, cannot_inject(why))
        if run.state is State.WORKING and len(run.returned) == len(run.ranks):
            self._release()
        if run.state is not State.ENDED and not run.ending and run.ranks and len(run.exited) == len(run.ranks):
            self._all_exited()
        self._shutdown.end_if_saved()

    def _forms_its_own_group(self) -> bool:
        """A script that imports the API may yet destroy that group, and call a resilient function."""
        run = self._run
        return run.startup_wait.complete and not (run.job.uses_api or run.job.imports_api or run.ending)

    def _time_work_outside_loops(self) -> None:
        run, rank = self._run, self._run.ranks[0]
        if run.incident_began is not None:
            return
        if not run.begun or rank.health.warm_steps >= 0 or rank.health.generation != run.generation:
            self._left_loops_at = None
        elif self._left_loops_at is None:
            self._left_loops_at = run.now
        self._seconds_outside_loops = 0.0 if self._left_loops_at is None else rank.looked - self._left_loops_at

    def _release(self) -> None:
        run = self._run
        run.state, run.released = State.RELEASED, True
        run.round = RecoveryRound(run.ranks, run.generation, run.now)
        run.goodput.finish(run.now)
        run.goodput.known &= run.has_looped
        if run.job.named_folder and not run.has_looped:
            run.out.announce(events.nothing_saved())
        run.out.order(release=pb.Release())

    def _form(self) -> None:
        run = self._run
        culprits = {symptom.incident().rank for symptom in run.round.root_cause.culprits}
        culprits.update([run.incident.rank] if run.incident else [])  # which an earlier controller may have found
        if run.ending:
            self._shutdown.persist(
                run.ending, newest=True, last=self._state_source.to_save(run.ranks.values(), culprits)
            )
            return
        if (plan := self._state_source.plan(run.ranks.values(), culprits)) is None:
            return
        if problem := self._state_source.problem:
            if not run.begun:
                flag = "--resume_from" if run.job.resume_from else "--checkpoint_dir"
                self._shutdown.end(_WRONG_USAGE, f"{flag}: {problem}")
                return
            run.out.announce(events.warning(problem))
        if run.trained and (ahead := self._state_source.too_far_ahead(run.ranks.values(), plan)):
            self._processes.start(ahead)
            return
        run.trained = plan.commit_index > 0
        run.state, self._plan = State.WORKING, plan
        self._state_source.formed = run.generation
        for rank in run.ranks.values():
            rank.become(Status.WORKING, run.now)
        if plan.source == "checkpoint" and not run.begun:
            run.out.announce(events.resumed_from(plan))
        if plan.outvoted:
            run.out.announce(events.outvoted(plan))
        host = run.ranks[0]
        form = pb.FormGroup(
            peers=[rank.endpoint for rank in run.ranks.values()],
            store_port=host.store_port,
            store_rank=host.number,
            commit_index=plan.commit_index,
            transfers=plan.transfers,
            incident=run.incident,
            skipped_steps=run.budget.skipped_steps,
            saved=plan.saved,
        )
        self._command_queue.note_forming(plan.step)
        run.out.order(form=form)

    def _stage_finished(self, stage: pb.Stage, seconds: float) -> None:
        run = self._run
        if run.incident_began is not None:
            run.out.announce(events.stage(stage, seconds))
        # A function with no loop resumes only as it returns, which may be days later.
        if stage == pb.REBUILD_GROUP and not (run.has_looped or self._plan.commit_index):
            self._note_entered_afresh()
        elif stage == pb.RESUME:
            self._note_resumed()

    def _note_entered_afresh(self) -> None:
        run = self._run
        if run.incident_began is not None:
            run.out.announce(events.recovered_before_loops(run.now - run.incident_began, run.generation > 0))
        elif run.generation and any(not rank.ready.pristine for rank in run.ranks.values()):
            run.out.announce(events.entered_again())
        run.incident_began = run.incident = None

    def _note_resumed(self) -> None:
        run, plan = self._run, self._plan
        lost = max(0, run.committed_steps - plan.step)
        redone = self._seconds_outside_loops
        if redone < _NOTICEABLE_SECONDS or (run.incident and run.incident.kind == FaultKind.HANG):
            redone = 0.0  # a hang's time counts as lost already, and was no work
        unprotected = run.round.unprotected and plan.step > 0
        if run.incident_began is not None:
            seconds, setup_seconds = run.now - run.incident_began, run.round.setup_seconds
            if unprotected:
                run.out.announce(events.recovered_unprotected(plan, seconds, setup_seconds))
            else:
                run.out.announce(events.recovered(plan, lost, seconds, setup_seconds, redone))
            run.goodput.known &= not unprotected
        elif unprotected:
            run.out.announce(events.resumed_unprotected(plan.step))
        run.goodput.discard(redone)
        run.goodput.resume(run.now, lost)
        run.committed_steps = plan.step
        run.incident_began = run.incident = None
        self._left_loops_at, self._seconds_outside_loops = None, 0.0

    def _all_exited(self) -> None:
        run = self._run
        if self._fault_handler.culprit_search:
            self._fault_handler.pursue(self._fault_handler.culprit_search)
        else:
            self._fault_handler.conclude()
        if run.state is State.RELEASED and run.round.root_cause.culprits:
            self._fault_handler.end_after_release()
        elif run.state is not State.ENDED and run.exited and not run.ending:
            self._shutdown.persist(self._ending_when_finished())

    def _ending_when_finished(self) -> PendingEnd:
        run = self._run
        if not run.job.injects or run.has_looped:
            return PendingEnd(0, "all ranks finished")
        why = (
            "the function has returned with no such loop"
            if run.released
            else "the task has ended without calling a resilient function"
        )
        return PendingEnd(_WRONG_USAGE, cannot_inject(why))
