"""Moves the job on once all ranks have done their part: settles, forms the group, resumes and releases."""

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import notices
from rankguard.supervisor.commands import Commands
from rankguard.supervisor.crew import Crew
from rankguard.supervisor.desk import Desk
from rankguard.supervisor.ending import Ending
from rankguard.supervisor.finale import Finale
from rankguard.supervisor.plan import Plan
from rankguard.supervisor.ranks import Status
from rankguard.supervisor.recovery import Round
from rankguard.supervisor.run import Run, State
from rankguard.supervisor.sourcing import Sourcing
from rankguard.supervisor.triage import Triage


class Progress:
    def __init__(
        self, run: Run, crew: Crew, finale: Finale, triage: Triage, commands: Commands, desk: Desk, sourcing: Sourcing
    ) -> None:
        self._run = run
        self._crew = crew
        self._finale = finale
        self._triage = triage
        self._commands = commands
        self._desk = desk
        self._sourcing = sourcing
        self._plan = Plan()

    def advance(self) -> None:
        run, round_ = self._run, self._run.round
        if run.state is State.GATHERING and run.job.uses_api and not round_.unhalted:
            self._triage.conclude()
            if run.state is State.GATHERING and not round_.settled:
                round_.settled = True
                if run.generation:
                    run.out.order(settle=pb.Settle(passed=round_.passed, incident=run.incident))
        if run.state is State.GATHERING and round_.all_ready():
            self._form()
        if run.state in (State.GATHERING, State.WORKING) and not run.ending:
            for stage, seconds in round_.finished_stages(run.now, formed=run.state is State.WORKING):
                self._stage_finished(stage, seconds)
        if run.state is State.WORKING:
            self._commands.serve_the_desk()
        if run.state is State.WORKING and len(run.returned) == len(run.ranks):
            run.state, run.released = State.RELEASED, True
            run.round = Round(run.ranks, run.generation, run.now)
            run.goodput.finish(run.now)
            run.out.order(release=pb.Release())
        if run.state is not State.ENDED and not run.ending and run.ranks and len(run.exited) == len(run.ranks):
            self._all_exited()
        self._finale.end_if_saved()

    def _form(self) -> None:
        run = self._run
        culprits = {symptom.incident().rank for symptom in run.round.inquiry.culprits}
        culprits.update([run.incident.rank] if run.incident else [])  # which an earlier controller may have found
        if run.ending:
            self._finale.persist(run.ending, newest=True, last=self._sourcing.to_save(run.ranks.values(), culprits))
            return
        if (plan := self._sourcing.plan(run.ranks.values(), culprits)) is None:
            return
        if problem := self._sourcing.problem:
            if not run.begun:
                self._finale.end(2, f"--checkpoint_dir: {problem}")
                return
            run.out.announce(notices.warning(problem))
        if run.trained and (ahead := self._sourcing.too_far_ahead(run.ranks.values(), plan)):
            self._crew.start(ahead)
            return
        run.trained = plan.mark > 0
        run.state, self._plan = State.WORKING, plan
        self._sourcing.formed = run.generation
        for rank in run.ranks.values():
            rank.become(Status.WORKING, run.now)
        if plan.source == "checkpoint" and not run.begun:
            run.out.announce(notices.resumed_from(plan))
        if plan.outvoted:
            run.out.announce(notices.outvoted(plan))
        host = run.ranks[0]
        form = pb.Form(
            peers=[rank.endpoint for rank in run.ranks.values()],
            store_port=host.store_port,
            store_rank=host.number,
            mark=plan.mark,
            transfers=plan.transfers,
            incident=run.incident,
            skipped_steps=run.budget.skipped_steps,
            saved=plan.saved,
        )
        self._desk.note_forming(plan.step)
        run.out.order(form=form)

    def _stage_finished(self, stage: pb.Stage, seconds: float) -> None:
        run = self._run
        if run.incident_began is not None:
            run.out.announce(notices.stage(stage, seconds))
        if stage != pb.RESUME:
            return
        lost = max(0, run.committed_steps - self._plan.step)
        if run.incident_began is not None:
            seconds = run.now - run.incident_began
            run.out.announce(notices.recovered(self._plan, lost, seconds, run.round.setup_seconds))
        run.goodput.resume(run.now, lost)
        run.committed_steps = self._plan.step
        run.incident_began = run.incident = None

    def _all_exited(self) -> None:
        run = self._run
        if self._triage.inquest:
            self._triage.pursue(self._triage.inquest)
        else:
            self._triage.conclude()
        if run.state is State.RELEASED and run.round.inquiry.culprits:
            self._triage.end_after_release()
        elif run.state is not State.ENDED and run.exited and not run.ending:
            self._finale.persist(Ending(0, "all ranks finished"))
