"""The controller's decisions. Messages and the time go in, orders come out: no I/O, clock or randomness.

    JOINING -> GATHERING -> WORKING -> RELEASED -> ENDED
                  ^___________|
                     a fault

GATHERING is stop and clean: it lasts until every rank is Ready, with no group. WORKING is rebuild group,
repair, resume and training. A script that does not use the API stays in GATHERING all its life.
"""

import enum
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from rankguard.faults.classify import signal_name
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import notices
from rankguard.supervisor.arrivals import DEFAULT_ARRIVAL_SECONDS, Arrivals, Reminder
from rankguard.supervisor.blame import Symptom
from rankguard.supervisor.deadlock import DeadlockWatch
from rankguard.supervisor.inquest import Inquest
from rankguard.supervisor.plan import Plan, plan_repair
from rankguard.supervisor.policy import DEFAULT_MAX_RESTARTS, Budget, GiveUp, Remedy, remedy_for
from rankguard.supervisor.ranks import Rank, Status
from rankguard.supervisor.recovery import Goodput, Round

CLEAN_SECONDS = 600.0  # a stopping rank is alive, but never gets Ready
FAREWELL_SECONDS = 60.0  # after the function, the others may be saving the result when one rank fails

_AFTER_RELEASE = GiveUp("a rank failed after the resilient function had returned")


class State(enum.Enum):
    JOINING = enum.auto()
    GATHERING = enum.auto()
    WORKING = enum.auto()
    RELEASED = enum.auto()
    ENDED = enum.auto()


class Core:
    def __init__(self) -> None:
        self.state = State.JOINING
        self.generation = 0
        self.ranks: dict[int, Rank] = {}
        self._job = pb.JobSpec()
        self._now = 0.0
        self._orders: list[pb.Order] = []
        self._round = Round((), 0, 0.0)
        self._plan = Plan()
        self._incident_began: float | None = None
        self._incident: pb.Incident | None = None
        self._committed_steps = 0
        self._trained = False  # whether objects built outside the function may have changed
        self._restarts = 0
        self._budget = Budget()
        self._goodput = Goodput()
        self._deadlock = DeadlockWatch()
        self._arrivals = Arrivals(DEFAULT_ARRIVAL_SECONDS, 0.0)
        self._inquest: Inquest | None = None
        self._look_pending = False
        self._returned: set[int] = set()
        self._exited: set[int] = set()
        self._advice_given: set[str] = set()

    def handle(self, message: pb.AgentMessage, now: float) -> list[pb.Order]:
        self._now = now
        match None if self.state is State.ENDED else message.WhichOneof("body"):
            case "hello":
                self._admit(message.hello)
            case "health":
                self._note_health(message.health.ranks)
            case "report":
                self._note_report(self.ranks[message.report.rank], message.report)
            case "sightings":
                self._note_sightings(message.sightings.ranks)
            case "signalled":
                number = message.signalled.signal
                self._end(128 + number, f"the launcher got {signal_name(number)}")
        return self._advance()

    def tick(self, now: float) -> list[pb.Order]:
        """Acts on deadlines. Call it a few times a second."""
        self._now = now
        waited = 0.0 if self._incident_began is None else now - self._incident_began
        if self.state is State.WORKING:
            if symptom := self._deadlock.look(self.ranks.values()):
                self._note_symptom(symptom)
        elif self.state is State.RELEASED:
            if waited > FAREWELL_SECONDS:
                self._end_after_release()
        elif self.state is State.GATHERING and self._inquest:
            self._pursue(self._inquest)
        elif self.state is State.GATHERING:
            self._chase_stoppers()
            self._await_arrivals()
        return self._advance()

    # What agents and workers say

    def _admit(self, hello: pb.Hello) -> None:
        self._job.CopyFrom(hello.job)
        for number in hello.ranks:
            log = PurePosixPath(hello.log_dir, f"{hello.log_stem or 'worker'}_{number}.log")
            self.ranks[number] = Rank(number, hello.host, hello.address, str(log) if hello.log_dir else "not kept")
        if self.state is State.JOINING and len(self.ranks) == self._job.world_size:
            self.ranks = dict(sorted(self.ranks.items()))
            self.state = State.GATHERING
            self._round = Round(self.ranks, self.generation, self._now)
            self._start(self.ranks.values())

    def _note_health(self, healths: Iterable[pb.Health]) -> None:
        for health in healths:
            self.ranks[health.rank].note_health(health, self._now)
            self._budget.note_mark(health.mark)
            if health.steps:
                self._committed_steps = max(self._committed_steps, health.steps[-1].step + 1)

    def _note_sightings(self, sightings: Iterable[pb.Sighting]) -> None:
        self._look_pending = False
        for sighting in sightings:
            if self.ranks[sighting.rank].status is Status.BOOTING:
                self.ranks[sighting.rank].note_sighting(sighting, self._now)
        if self._inquest:
            self._pursue(self._inquest)
        elif self.state is State.GATHERING:
            self._await_arrivals()

    def _note_report(self, rank: Rank, report: pb.Report) -> None:
        body = report.WhichOneof("body")
        if rank.status is Status.ORDERED and body != "started":
            return
        # These are about the process, so they hold whatever its generation.
        if body == "started":
            rank.become(Status.BOOTING, self._now)
            self._halted(rank, report.started.passed)
            self._announce(notices.worker_started(rank, report.started.pid))
        elif body == "exited":
            self._note_exit(rank, report.exited)
        elif body == "fault":
            self._note_symptom(Symptom(rank, report.fault))
        elif body == "advice" and report.advice.text not in self._advice_given:
            self._advice_given.add(report.advice.text)
            self._announce(notices.warning(report.advice.text, rank=rank.number))
        elif report.generation == self.generation:
            self._note_progress(rank, report)

    def _note_progress(self, rank: Rank, report: pb.Report) -> None:
        match report.WhichOneof("body"):
            case "halted":
                self._halted(rank, report.halted.passed)
            case "stuck" if rank.status is Status.STOPPING:
                self._replace_bystander(rank, "did not come out of its step in time")
            case "ready" if self._inquest:  # a rank failed before the job was known to use the API
                self._conclude()
            case "ready" if rank.status in (Status.BOOTING, Status.STOPPING):
                self._job.uses_api = True
                rank.become(Status.READY, self._now)
                rank.ready = report.ready
                self._round.reach(rank.number, pb.CLEAN)
            case "reached" if report.reached.stage == pb.RESUME:
                self._round.resumed(report.reached.setup_seconds)
            case "reached":
                self._round.reach(rank.number, report.reached.stage)
            case "finished":
                self._returned.add(rank.number)

    def _note_exit(self, rank: Rank, exited: pb.Exited) -> None:
        never_entered = rank.status is Status.BOOTING and not self.generation
        expected = self.state is State.RELEASED or not self._job.uses_api or never_entered
        rank.become(Status.EXITED, self._now)
        rank.exit_code = exited.code
        self._exited.add(rank.number)
        for number in exited.alike:
            self._round.inquiry.heard.setdefault(number, exited.fault)
        if exited.code or not expected:
            self._note_symptom(Symptom(rank, exited.fault, dead=True))
        self._halted(rank, exited.passed)

    def _halted(self, rank: Rank, passed: int) -> None:
        if rank.number in self._round.unhalted:
            self._round.unhalted.remove(rank.number)
            self._round.passed = max(self._round.passed, passed)
            self._trained |= passed > 0

    # Faults

    def _note_symptom(self, symptom: Symptom) -> None:
        if symptom.fault.mistake_at_start and not self._goodput.begun:
            symptom.fault.kind, symptom.fault.final = "user", True
        opens_round = self.state is State.WORKING or self._incident_began is None
        if self._incident_began is None:
            self._incident_began = self._now
        if self.state is State.WORKING:
            self._stop_all()
        elif opens_round:
            self._round.restart_clock(self._now)
        inquiry = self._round.inquiry
        if self._job.uses_api and (opens_round or inquiry.is_relapse(symptom)):
            self._round.out_of_budget = self._budget.spend(self._max_restarts)
        if inquiry.accuse(symptom):
            self._blame(symptom)
        elif self._job.uses_api and self.state is State.GATHERING and symptom.needs_new_process:
            self._start([symptom.rank])
        elif not self._job.uses_api and not self._inquest:
            self._inquest = Inquest(symptom, self._now)

    def _stop_all(self) -> None:
        self.state = State.GATHERING
        self._round = Round(self.ranks, self.generation, self._now)
        self._round.unhalted.update(self.ranks)
        self.generation += 1
        self._goodput.halt(self._now)
        self._returned.clear()
        for rank in self.ranks.values():
            if rank.status is Status.WORKING:
                rank.become(Status.STOPPING, self._now)
        self._order(stop=pb.Stop())

    def _blame(self, symptom: Symptom, replaced: bool = False) -> None:
        self._incident, self._inquest = symptom.incident(), None
        remedy = self._remedy_for(symptom)
        fatal = isinstance(remedy, GiveUp)
        self._announce(notices.fault(symptom, self._goodput.begun, fatal), self._round.struck_generation)
        if isinstance(remedy, GiveUp):
            if self.state is not State.RELEASED:
                self._end(1, remedy.reason, symptom)
        elif not self._job.uses_api:
            self._restart_whole()
        elif remedy is Remedy.RESTART_ALL:
            self._start(self.ranks.values())
        elif remedy is Remedy.REPLACE and not replaced:
            self._start([symptom.rank])

    def _remedy_for(self, symptom: Symptom) -> Remedy | GiveUp:
        if self.state is State.RELEASED:
            return _AFTER_RELEASE
        if not self._job.uses_api:
            spent = self._budget.spend(self._max_restarts)
            return GiveUp(symptom.why_final) if symptom.why_final else spent or Remedy.RESTART_ALL
        remedy = remedy_for(symptom, self._job.modes)
        if isinstance(remedy, GiveUp):
            return remedy
        return self._budget.check_repeat(symptom) or self._round.out_of_budget or remedy

    def _conclude(self) -> None:
        if symptom := self._round.inquiry.conclude():
            self._blame(symptom, replaced=symptom.needs_new_process)

    def _pursue(self, inquest: Inquest) -> None:
        if symptom := inquest.culprit(self.ranks.values(), self._round.inquiry.heard):
            self._blame(symptom)
        elif inquest.is_over(self.ranks.values(), self._now):
            self._conclude()
        elif not self._look_pending and inquest.take_turn_to_look(self._now):
            self._look(all_stacks=inquest.first.fault.waited)

    def _restart_whole(self) -> None:
        self.generation += 1
        self._restarts += 1
        self._incident_began = None
        self._round = Round(self.ranks, self.generation, self._now)
        self._announce(notices.restarted_whole(self._restarts, self._max_restarts))
        self._start(self.ranks.values())

    def _chase_stoppers(self) -> None:
        # A silent rank may only be holding the GIL. If it has the last copy, it is worth the longer wait.
        donor_left = not self._trained or any(rank.may_donate and not rank.silent for rank in self.ranks.values())
        for rank in self.ranks.values():
            overdue = (rank.silent and donor_left) or rank.looked - rank.since > CLEAN_SECONDS
            if rank.status is Status.STOPPING and overdue:
                self._replace_bystander(rank, "did not answer the order to stop")

    def _await_arrivals(self) -> None:
        ranks = self.ranks.values()
        match self._arrivals.judge(ranks, self._now):
            case Symptom() as symptom:
                return self._blame(symptom)
            case Reminder(text, rank):
                self._announce(notices.warning(text, rank=rank))
        some_ready = any(rank.status is Status.READY for rank in ranks)
        if not (self._job.dry_run or self._look_pending) and self._arrivals.take_turn_to_look(ranks, self._now):
            self._look(all_stacks=some_ready or bool(self._exited))
        if self._arrivals.complete and not (self.generation or some_ready):
            self._job.uses_api = False  # the script names the API, but has formed a group of its own
        return None

    def _replace_bystander(self, rank: Rank, why: str) -> None:
        self._announce(notices.replaced_bystander(rank, why))
        self._start([rank])

    # Moving on

    def _advance(self) -> list[pb.Order]:
        round_ = self._round
        if self.state is State.GATHERING and self._job.uses_api and not round_.unhalted:
            self._conclude()
            if self.state is State.GATHERING and not round_.settled:
                round_.settled = True
                if self.generation:
                    self._order(settle=pb.Settle(passed=round_.passed, incident=self._incident))
        if self.state is State.GATHERING and round_.all_ready():
            self._form()
        if self.state in (State.GATHERING, State.WORKING):
            for stage, seconds in round_.finished_stages(self._now, formed=self.state is State.WORKING):
                self._stage_finished(stage, seconds)
        if self.state is State.WORKING and len(self._returned) == len(self.ranks):
            self.state = State.RELEASED
            self._round = Round(self.ranks, self.generation, self._now)
            self._goodput.finish(self._now)
            self._order(release=pb.Release())
        if self.state is not State.ENDED and self.ranks and len(self._exited) == len(self.ranks):
            self._all_exited()
        orders, self._orders = self._orders, []
        return orders

    def _form(self) -> None:
        plan = plan_repair({number: rank.ready for number, rank in self.ranks.items()})
        used = [rank for rank in self.ranks.values() if not rank.ready.pristine]
        if not plan.mark and self._trained and used:
            # Training has changed whatever the script built outside the function.
            self._start(used)
            return
        self._trained = plan.mark > 0
        self.state, self._plan = State.WORKING, plan
        for rank in self.ranks.values():
            rank.become(Status.WORKING, self._now)
        if plan.outvoted:
            self._announce(notices.outvoted(plan))
        host = self.ranks[0]
        form = pb.Form(
            peers=[pb.Endpoint(address=rank.address, port=rank.ready.peer_port) for rank in self.ranks.values()],
            store_port=host.ready.store_port,
            store_rank=host.number,
            mark=plan.mark,
            transfers=[pb.Transfer(donor=donor, receiver=receiver) for donor, receiver in plan.transfers],
            incident=self._incident,
        )
        self._order(form=form)

    def _stage_finished(self, stage: pb.Stage, seconds: float) -> None:
        if self._incident_began is not None:
            self._announce(notices.stage(stage, seconds))
        if stage != pb.RESUME:
            return
        if self._incident_began is not None:
            lost = max(0, self._committed_steps - self._plan.step)
            seconds = self._now - self._incident_began
            self._announce(notices.recovered(self._plan, lost, seconds, self._round.setup_seconds))
        self._goodput.resume(self._now, from_scratch=not self._plan.mark)
        self._committed_steps = self._plan.step
        self._incident_began = self._incident = None

    def _all_exited(self) -> None:
        if self._inquest:
            self._pursue(self._inquest)
        else:
            self._conclude()
        if self.state is State.RELEASED and self._round.inquiry.culprits:
            self._end_after_release()
        elif self.state is not State.ENDED and self._exited:
            self._end(0, "all ranks finished")

    def _end_after_release(self) -> None:
        self._conclude()
        self._end(1, _AFTER_RELEASE.reason, self._round.inquiry.culprits[0])

    # Orders

    @property
    def _max_restarts(self) -> int:
        if self._job.HasField("max_restarts"):
            return self._job.max_restarts
        return DEFAULT_MAX_RESTARTS if self._job.uses_api else 0

    def _start(self, ranks: Iterable[Rank]) -> None:
        numbers = []
        for rank in ranks:
            if rank.status is not Status.ORDERED:
                rank.become(Status.ORDERED, self._now)
                self._exited.discard(rank.number)
                self._round.fall_back(rank.number)
                numbers.append(rank.number)
        if numbers:
            limit = self._job.arrival_seconds if self._job.HasField("arrival_seconds") else DEFAULT_ARRIVAL_SECONDS
            self._arrivals = Arrivals(limit, self._now)
            self._order(ranks=numbers, start=pb.Start(restart_count=self._restarts, max_restarts=self._max_restarts))

    def _end(self, exit_code: int, why: str, culprit: Symptom | None = None) -> None:
        self.state = State.ENDED
        cause = f"rank {culprit.rank.number}: {culprit.fault.message}" if culprit else ""
        self._announce(notices.job_ended(exit_code, why, cause, self._goodput.share(self._now), self.ranks.values()))
        end = pb.End(exit_code=exit_code)
        if culprit:
            end.verdict[:] = notices.verdict(
                culprit, self._goodput.begun, self.ranks.values(), self._round.inquiry.heard
            )
            end.cause.CopyFrom(culprit.fault)
            end.cause_exit_code = culprit.rank.exit_code if culprit.dead else 0
        self._order(end=end)

    def _look(self, all_stacks: bool) -> None:
        self._look_pending = True
        self._order(look=pb.Look(all_stacks=all_stacks))

    def _announce(self, notice: pb.Notice, generation: int | None = None) -> None:
        self._orders.append(pb.Order(generation=self.generation if generation is None else generation, notice=notice))

    def _order(self, **fields: Any) -> None:
        self._orders.append(pb.Order(generation=self.generation, **fields))
