"""The controller's decisions. Messages and the time go in, orders come out: no I/O, clock or randomness.

    JOINING -> GATHERING -> WORKING -> RELEASED -> PERSISTING -> ENDED
                  ^___________|
                     a fault

GATHERING is stop and clean: it lasts until every rank is Ready, with no group. WORKING is rebuild group,
repair, resume and training. A script that does not use the API stays in GATHERING all its life.
A job that cannot go on gathers once more, to save what its ranks hold, and PERSISTING waits for the disk.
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
from rankguard.supervisor.desk import Desk
from rankguard.supervisor.ending import PERSIST_SECONDS, RESUMABLE, Ending
from rankguard.supervisor.inquest import Inquest
from rankguard.supervisor.outbox import Outbox
from rankguard.supervisor.plan import Plan
from rankguard.supervisor.policy import DEFAULT_MAX_RESTARTS, Budget, GiveUp, Remedy, remedy_for
from rankguard.supervisor.ranks import Rank, Status
from rankguard.supervisor.recovery import Goodput, Round
from rankguard.supervisor.sourcing import Sourcing
from rankguard.supervisor.watch import Watch

CLEAN_SECONDS = 600.0  # a stopping rank is alive, but never gets Ready
FAREWELL_SECONDS = 60.0  # after the function, the others may be saving the result when one rank fails

_AFTER_RELEASE = GiveUp("a rank failed after the resilient function had returned")


class State(enum.Enum):
    JOINING = enum.auto()
    GATHERING = enum.auto()
    WORKING = enum.auto()
    RELEASED = enum.auto()
    PERSISTING = enum.auto()
    ENDED = enum.auto()


class Core:
    def __init__(self) -> None:
        self.state = State.JOINING
        self.ranks: dict[int, Rank] = {}
        self._job = pb.JobSpec()
        self._now = 0.0
        self._out = Outbox()
        self._round = Round((), 0, 0.0)
        self._plan = Plan()
        self._incident_began: float | None = None
        self._incident: pb.Incident | None = None
        self._committed_steps = 0
        self._trained = False  # whether objects built outside the function may have changed
        self._restarts = 0
        self._budget = Budget()
        self._goodput = Goodput()
        self._watch = Watch(self._job, self._out)
        self._sourcing = Sourcing(self._job, self._out)
        self._desk = Desk(self._out)
        self._stop: Ending | None = None  # asked for, and waiting for the gate
        self._ending: Ending | None = None
        self._arrivals = Arrivals(DEFAULT_ARRIVAL_SECONDS, 0.0)
        self._inquest: Inquest | None = None
        self._returned: set[int] = set()
        self._exited: set[int] = set()
        self._advice_given: set[str] = set()

    @property
    def generation(self) -> int:
        return self._out.generation

    def handle(self, message: pb.AgentMessage, now: float) -> list[pb.Order]:
        self._now = now
        match message.WhichOneof("body"):
            case "command":
                self._obey(message.command)
            case _ if self.state is State.ENDED:
                pass
            case "hello":
                self._admit(message.hello)
            case "health":
                self._note_health(message.health.ranks)
            case "report" if self.state is not State.PERSISTING or message.report.HasField("spoilt"):
                self._note_report(self.ranks[message.report.rank], message.report)
            case "sightings":
                self._note_sightings(message.sightings.ranks)
            case "signalled":
                self._note_signal(message.signalled)
            case "stored":
                self._note_stored(message.stored)
            case "recalled":
                self._sourcing.recalled = message.recalled
                if message.recalled.path and not self._goodput.begun:
                    self._out.announce(notices.resumed_from(message.recalled))
            case "persisted" if self._ending:
                self._end(*self._ending.outcome(message.persisted), self._ending.culprit)
        return self._advance()

    def tick(self, now: float) -> list[pb.Order]:
        """Acts on deadlines. Call it a few times a second."""
        self._now = now
        waited = 0.0 if self._incident_began is None else now - self._incident_began
        ending = self._ending or self._stop
        if ending and self.state is not State.ENDED and now > ending.deadline:
            self._end(*ending.outcome(None), ending.culprit)
        elif self.state is State.WORKING and self._stop and self._stop.step_is_overdue(self.ranks.values(), now):
            self._save_and_end(self._stop)
        elif self.state is State.WORKING:
            training = self._goodput.begun and self._incident_began is None and self._desk.paused_at is None
            for symptom in self._watch.tick(self.ranks.values(), now, training):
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
        self._watch = Watch(self._job, self._out)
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
            if health.steps and (new := health.steps[-1].step + 1 - self._committed_steps) > 0:
                self._committed_steps += new
                self._goodput.steps += min(new, len(health.steps))

    def _note_sightings(self, sightings: Iterable[pb.Sighting]) -> None:
        self._out.looking = False
        for sighting in sightings:
            if self.ranks[sighting.rank].status in (Status.BOOTING, Status.WORKING):
                self.ranks[sighting.rank].note_sighting(sighting, self._now)
        if self._inquest:
            self._pursue(self._inquest)
        elif self.state is State.GATHERING:
            self._await_arrivals()
        elif self.state is State.WORKING:
            for symptom in self._watch.after_look(self.ranks.values()):
                self._note_symptom(symptom)

    def _note_stored(self, stored: pb.Stored) -> None:
        self._watch.timetable.note_stored(stored)
        self._desk.note_stored(stored)
        if not stored.error:
            self._budget.note_good_snapshot(stored.mark)

    def _note_report(self, rank: Rank, report: pb.Report) -> None:
        body = report.WhichOneof("body")
        if rank.status is Status.ORDERED and body != "started":
            return
        if rank.status is Status.VACANT and not (body == "halted" or report.ready.stand_in):
            return
        # These are about the process, so they hold whatever its generation.
        if body == "started":
            rank.become(Status.BOOTING, self._now)
            self._halted(rank, report.started.passed)
            self._out.announce(notices.worker_started(rank, report.started.pid))
            if self._ending:
                self._start([rank])
        elif body == "exited":
            self._note_exit(rank, report.exited)
        elif body == "fault":
            self._note_symptom(Symptom(rank, report.fault))
        elif body == "advice" and report.advice.text not in self._advice_given:
            self._advice_given.add(report.advice.text)
            self._out.announce(notices.warning(report.advice.text, rank=rank.number))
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
            case "spoilt" if self.state is State.PERSISTING and self._ending and not self._ending.exit_code:
                self._ending = Ending(1, "the last state is bad", Symptom(rank, report.spoilt))
            case "spoilt" if self.state in (State.WORKING, State.RELEASED):
                self._note_symptom(Symptom(rank, report.spoilt))
            case "paused":
                self._desk.note_paused(rank.number, report.paused)
            case "ready" if rank.status in (Status.BOOTING, Status.STOPPING, Status.VACANT):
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
        if self._stop and not self._ending and self.state is not State.RELEASED:
            self._save_and_end(self._stop)  # the signal that stops the job has reached a loader's worker, say
        if self._ending:
            self._round.inquiry.heard.setdefault(symptom.rank.number, symptom.fault)
            if symptom.fault.spoilt and not self._sourcing.rolling_back:  # this decides what is saved, so it is told
                self._sourcing.rolling_back = True
                self._out.announce(notices.fault(symptom, begun=True, fatal=False))
            self._start([symptom.rank] if symptom.needs_new_process else [])
        else:
            self._look_into(symptom)

    def _look_into(self, symptom: Symptom) -> None:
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
        self._out.generation += 1
        self._goodput.halt(self._now)
        self._returned.clear()
        self._desk.note_broken()
        self._watch.note_broken()
        for rank in self.ranks.values():
            if rank.status is Status.WORKING:
                rank.become(Status.STOPPING, self._now)
        self._out.order(stop=pb.Stop())

    def _blame(self, symptom: Symptom, replaced: bool = False) -> None:
        self._incident, self._inquest = symptom.incident(), None
        remedy = self._remedy_for(symptom)
        fatal = isinstance(remedy, GiveUp)
        self._out.order(
            notice=notices.fault(symptom, self._goodput.begun, fatal), generation=self._round.struck_generation
        )
        self._watch.timetable.faults += 1
        self._sourcing.rolling_back |= symptom.fault.spoilt or remedy is Remedy.ROLL_BACK
        if symptom.fault.error_type == "Spike":
            self._out.announce(notices.spike(symptom))
        if isinstance(remedy, GiveUp):
            if self.state is not State.RELEASED:
                self._give_up(remedy, symptom)
        elif remedy is Remedy.SKIP:
            self._budget.skipped_steps.append(symptom.fault.step)
            self._out.announce(notices.batch_skipped(symptom.fault.step))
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
        if isinstance(remedy, Remedy):
            remedy = self._budget.escalate(symptom, remedy, self._job, self._max_restarts)
        return remedy if isinstance(remedy, GiveUp) else self._round.out_of_budget or remedy

    def _conclude(self) -> None:
        if not self._ending and (symptom := self._round.inquiry.conclude()):
            self._blame(symptom, replaced=symptom.needs_new_process)

    def _pursue(self, inquest: Inquest) -> None:
        if symptom := inquest.culprit(self.ranks.values(), self._round.inquiry.heard):
            self._blame(symptom)
        elif inquest.is_over(self.ranks.values(), self._now):
            self._conclude()
        elif not self._out.looking and inquest.take_turn_to_look(self._now):
            self._out.look(all_stacks=inquest.first.fault.waited)

    def _restart_whole(self) -> None:
        self._out.generation += 1
        self._restarts += 1
        self._incident_began = None
        self._round = Round(self.ranks, self.generation, self._now)
        self._out.announce(notices.restarted_whole(self._restarts, self._max_restarts))
        self._start(self.ranks.values())

    def _chase_stoppers(self) -> None:
        # A silent rank may only be holding the GIL. If it has the last copy, it is worth the longer wait.
        donor_left = not self._trained or any(rank.may_donate and not rank.silent for rank in self.ranks.values())
        patience = self._ending.clean_seconds if self._ending else CLEAN_SECONDS
        for rank in self.ranks.values():
            overdue = (rank.silent and donor_left) or rank.looked - rank.since > patience
            if rank.status is Status.STOPPING and overdue:
                self._replace_bystander(rank, "did not answer the order to stop")

    def _await_arrivals(self) -> None:
        if self._ending:
            return None
        ranks = self.ranks.values()
        match self._arrivals.judge(ranks, self._now):
            case Symptom() as symptom:
                return self._blame(symptom)
            case Reminder(text, rank):
                self._out.announce(notices.warning(text, rank=rank))
        some_ready = any(rank.status is Status.READY for rank in ranks)
        if not (self._job.dry_run or self._out.looking) and self._arrivals.take_turn_to_look(ranks, self._now):
            self._out.look(all_stacks=some_ready or bool(self._exited))
        if self._arrivals.complete and not (self.generation or some_ready):
            self._job.uses_api = False  # the script names the API, but has formed a group of its own
        return None

    def _replace_bystander(self, rank: Rank, why: str) -> None:
        if not self._ending:
            self._out.announce(notices.replaced_bystander(rank, why))
        self._start([rank])

    # Moving on

    def _advance(self) -> list[pb.Order]:
        round_ = self._round
        if self.state is State.GATHERING and self._job.uses_api and not round_.unhalted:
            self._conclude()
            if self.state is State.GATHERING and not round_.settled:
                round_.settled = True
                if self.generation:
                    self._out.order(settle=pb.Settle(passed=round_.passed, incident=self._incident))
        if self.state is State.GATHERING and round_.all_ready():
            self._form()
        if self.state in (State.GATHERING, State.WORKING) and not self._ending:
            for stage, seconds in round_.finished_stages(self._now, formed=self.state is State.WORKING):
                self._stage_finished(stage, seconds)
        if self.state is State.WORKING:
            self._serve_the_desk()
        if self.state is State.WORKING and len(self._returned) == len(self.ranks):
            self.state = State.RELEASED
            self._round = Round(self.ranks, self.generation, self._now)
            self._goodput.finish(self._now)
            self._out.order(release=pb.Release())
        if self.state is not State.ENDED and not self._ending and self.ranks and len(self._exited) == len(self.ranks):
            self._all_exited()
        return self._out.take()

    def _form(self) -> None:
        if self._ending:
            last = self._sourcing.from_ranks(self.ranks.values())
            self._persist(self._ending, newest=True, mark=last.mark, donor=last.donor)
            return
        if (plan := self._sourcing.plan(self.ranks.values())) is None:
            return
        if self._trained and (ahead := self._sourcing.too_far_ahead(self.ranks.values(), plan)):
            self._start(ahead)
            return
        self._trained = plan.mark > 0
        self.state, self._plan = State.WORKING, plan
        for rank in self.ranks.values():
            rank.become(Status.WORKING, self._now)
        if plan.outvoted:
            self._out.announce(notices.outvoted(plan))
        host = self.ranks[0]
        form = pb.Form(
            peers=[pb.Endpoint(address=rank.address, port=rank.ready.peer_port) for rank in self.ranks.values()],
            store_port=host.ready.store_port,
            store_rank=host.number,
            mark=plan.mark,
            transfers=[pb.Transfer(donor=donor, receiver=receiver) for donor, receiver in plan.transfers],
            incident=self._incident,
            skipped_steps=self._budget.skipped_steps,
            from_saved=bool(plan.recalled),
        )
        self._desk.note_forming(plan.step)
        self._out.order(form=form)

    def _stage_finished(self, stage: pb.Stage, seconds: float) -> None:
        if self._incident_began is not None:
            self._out.announce(notices.stage(stage, seconds))
        if stage != pb.RESUME:
            return
        lost = max(0, self._committed_steps - self._plan.step)
        if self._incident_began is not None:
            seconds = self._now - self._incident_began
            self._out.announce(notices.recovered(self._plan, lost, seconds, self._round.setup_seconds))
        self._goodput.resume(self._now, lost)
        self._committed_steps = self._plan.step
        self._incident_began = self._incident = None
        self._sourcing.note_resumed()

    def _all_exited(self) -> None:
        if self._inquest:
            self._pursue(self._inquest)
        else:
            self._conclude()
        if self.state is State.RELEASED and self._round.inquiry.culprits:
            self._end_after_release()
        elif self.state is not State.ENDED and self._exited and not self._ending:
            self._persist(Ending(0, "all ranks finished"))

    def _end_after_release(self) -> None:
        self._conclude()
        self._persist(Ending(1, _AFTER_RELEASE.reason, self._round.inquiry.culprits[0]))

    # Commands and signals

    def _obey(self, command: pb.Command) -> None:
        if not self._job.uses_api:
            self._desk.refuse(command, "the job has not called a resilient function; a signal ends it")
        elif self._ending or self.state in (State.RELEASED, State.ENDED):
            self._desk.refuse(command, "the job has ended its training")
        elif command.verb == "pause" and "TSP" not in self._job.modes:
            self._desk.refuse(command, "a pause needs mode TSP, which is off")
        else:
            self._desk.take(command, max((rank.health.mark for rank in self.ranks.values()), default=0))
            if command.verb == "stop" and not self._stop:
                self._ask_to_stop(Ending(RESUMABLE, "stopped on request"), "an operator")
            else:
                self._out.announce(notices.requested(command.verb, "an operator"))

    def _serve_the_desk(self) -> None:
        was_paused = self._desk.paused_at is not None
        if self._desk.advance(len(self.ranks)) and self._stop:
            self._persist(self._stop, newest=True)
        elif self._desk.paused_at is not None:
            self._goodput.halt(self._now)
        elif was_paused:
            self._goodput.resume(self._now)

    def _note_signal(self, signalled: pb.Signalled) -> None:
        stop = Ending.for_signal(signalled, self._now)
        if not (signalled.HasField("save_seconds") and self._job.uses_api):
            self._end(stop.code_if_unsaved, stop.reason)
        elif self._ending:
            self._ending.deadline = min(self._ending.deadline, stop.deadline)
            self._ending.clean_seconds = min(self._ending.clean_seconds, stop.clean_seconds)
        elif self.state is State.RELEASED:
            self._persist(Ending(stop.code_if_unsaved, stop.reason, deadline=stop.deadline))
        else:
            self._ask_to_stop(stop, signal_name(signalled.signal))

    def _ask_to_stop(self, stop: Ending, by: str) -> None:
        self._stop = stop
        if at_the_gate := self._goodput.begun and self.state is State.WORKING and self._incident_began is None:
            self._desk.stop()
        self._out.announce(notices.requested("stop", by))
        if not self._goodput.begun:
            self._end(RESUMABLE, f"{stop.reason}, before the first step")
        elif not at_the_gate:
            self._save_and_end(stop)

    # The end

    def _give_up(self, why: GiveUp, culprit: Symptom) -> None:
        if "TTP" in self._job.modes and self._goodput.begun:
            self._save_and_end(Ending(RESUMABLE if why.resumable else 1, why.reason, culprit))
        else:
            self._persist(Ending(1, why.reason, culprit))

    def _save_and_end(self, ending: Ending) -> None:
        """Gathers the ranks as for a recovery, but saves their state instead."""
        self._ending = ending
        if self.state is State.WORKING:
            self._stop_all()
        unfit = [rank for rank in self.ranks.values() if rank.status in (Status.BOOTING, Status.EXITED)]
        self._start([*unfit, *([ending.culprit.rank] if ending.culprit and ending.culprit.fault.sticky else [])])

    def _persist(self, ending: Ending, **what: Any) -> None:
        if self._goodput.begun:
            self._goodput.finish(self._now)
            self.state, self._ending = State.PERSISTING, ending
            ending.deadline = min(ending.deadline, self._now + PERSIST_SECONDS)
            self._out.order(persist=pb.Persist(**what))
        else:
            self._end(ending.exit_code, ending.reason, ending.culprit)

    # Orders

    @property
    def _max_restarts(self) -> int:
        if self._job.HasField("max_restarts"):
            return self._job.max_restarts
        return DEFAULT_MAX_RESTARTS if self._job.uses_api else 0

    def _start(self, ranks: Iterable[Rank]) -> None:
        """At the job's end no process starts: the agent reports for the rank, from the memory that it left."""
        numbers, status = [], Status.VACANT if self._ending else Status.ORDERED
        for rank in ranks:
            if rank.status not in (Status.ORDERED, status) and self.state is not State.PERSISTING:
                rank.become(status, self._now)
                self._exited.discard(rank.number)
                self._round.fall_back(rank.number)
                numbers.append(rank.number)
        if numbers and self._ending:
            self._out.order(ranks=numbers, stand_in=pb.StandIn())
        elif numbers:
            limit = self._job.arrival_seconds if self._job.HasField("arrival_seconds") else DEFAULT_ARRIVAL_SECONDS
            self._arrivals = Arrivals(limit, self._now)
            self._out.order(
                ranks=numbers, start=pb.Start(restart_count=self._restarts, max_restarts=self._max_restarts)
            )

    def _end(self, exit_code: int, why: str, culprit: Symptom | None = None) -> None:
        self.state = State.ENDED
        cause, timetable = notices.cause(culprit) if culprit else "", self._watch.timetable
        ended = notices.job_ended(exit_code, why, cause, self._goodput.share(self._now), self.ranks.values())
        end = pb.End(exit_code=exit_code, history=self._job.history)
        end.out_of_time = self._now > (self._ending or self._stop or Ending(0, "")).deadline
        end.history.faults += timetable.faults
        end.history.steps += self._goodput.steps
        if "ATO" in self._job.modes and (interval := timetable.advice(end.history, self._goodput.step_seconds)):
            self._out.announce(notices.advice(interval, end.history))
        self._out.announce(ended)
        self._desk.close(exit_code, ended.sentence)
        if culprit:
            end.verdict[:] = notices.verdict(
                culprit, self._goodput.begun, self.ranks.values(), self._round.inquiry.heard
            )
            end.cause.CopyFrom(culprit.fault)
            end.cause_exit_code = culprit.rank.exit_code if culprit.dead else 0
        self._out.order(end=end)
