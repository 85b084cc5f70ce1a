"""The course of a job's ranks, from their start through each recovery to the end.

    JOINING -> GATHERING -> WORKING -> RELEASED -> PERSISTING -> ENDED
                  ^___________|
                     a fault

GATHERING is stop and clean: it lasts until every rank is Ready, with no group. WORKING is rebuild group,
repair, resume and training. A script that does not use the API stays in GATHERING all its life.
A job that cannot go on gathers once more, to save what its ranks hold, and PERSISTING waits for the disk.
"""

import enum
from collections.abc import Iterable

from rankguard.faults.classify import signal_name
from rankguard.faults.wording import rank_list
from rankguard.proto import control_pb2 as pb
from rankguard.proto.ids import RESUMABLE
from rankguard.supervisor import notices
from rankguard.supervisor.arrivals import DEFAULT_ARRIVAL_SECONDS, Arrivals, Reminder
from rankguard.supervisor.blame import Symptom
from rankguard.supervisor.closing import Closing
from rankguard.supervisor.desk import Desk
from rankguard.supervisor.ending import PERSIST_SECONDS, Ending
from rankguard.supervisor.hosts import Hosts, Seat
from rankguard.supervisor.inquest import Inquest
from rankguard.supervisor.outbox import Outbox
from rankguard.supervisor.plan import Plan
from rankguard.supervisor.policy import DEFAULT_MAX_RESTARTS, Budget, GiveUp, Remedy, remedy_for
from rankguard.supervisor.ranks import STATUS_OF, Rank, Status
from rankguard.supervisor.recovery import Goodput, Round
from rankguard.supervisor.sourcing import Recalling, Sourcing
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


class Course:
    def __init__(self, job: pb.JobSpec, hosts: Hosts, outbox: Outbox) -> None:
        self.state = State.JOINING
        self.ranks: dict[int, Rank] = {}
        self.now = 0.0
        self.device_faults: list[int] = []  # ranks, for the core to count by host
        self._job = job
        self._hosts = hosts
        self._out = outbox
        self._round = Round((), 0, 0.0)
        self._plan = Plan()
        self._incident_began: float | None = None
        self._incident: pb.Incident | None = None
        self._committed_steps = 0
        self._trained = False  # whether objects built outside the function may have changed
        self._released = False
        self._restarts = 0
        self._budget = Budget()
        self._goodput = Goodput()
        self._watch = Watch(job, outbox)
        self._recalling = Recalling(hosts, outbox)
        self._sourcing = Sourcing(job, self._recalling, outbox)
        self._desk = Desk(outbox)
        self._stop: Ending | None = None  # asked for, and waiting for the gate
        self._ending: Ending | None = None
        self._closing: Closing | None = None
        self._published: dict[str, pb.Written] = {}  # by agent
        self._arrivals = Arrivals(DEFAULT_ARRIVAL_SECONDS, 0.0)
        self._inquest: Inquest | None = None
        self._returned: set[int] = set()
        self._exited: set[int] = set()
        self._advice_given: set[str] = set()

    @property
    def generation(self) -> int:
        return self._out.generation

    @property
    def begun(self) -> bool:
        return self._goodput.begun

    @property
    def is_ending(self) -> bool:
        return self._ending is not None or self.state in (State.RELEASED, State.ENDED)

    @property
    def arrival_seconds(self) -> float:
        return self._job.arrival_seconds if self._job.HasField("arrival_seconds") else DEFAULT_ARRIVAL_SECONDS

    def configure(self, job: pb.JobSpec) -> None:
        self._job.CopyFrom(job)
        self._watch = Watch(self._job, self._out)

    def begin(self) -> None:
        """Every rank has a host."""
        self._gather_ranks()
        self._start(self.ranks.values())

    def handle(self, message: pb.AgentMessage, sender: str) -> None:
        """An agent may speak only of its own ranks."""

        def is_its(about: pb.Health | pb.Sighting | pb.Report) -> bool:
            return self._hosts.speaker(about.rank) == sender

        match message.WhichOneof("body"):
            case "health":
                self._note_health(filter(is_its, message.health.ranks))
            case "report" if is_its(report := message.report):
                if self.state is not State.PERSISTING or report.HasField("spoilt"):
                    self._note_report(self.ranks[report.rank], report)
            case "sightings":
                self._out.looking.discard(sender)
                self._note_sightings(filter(is_its, message.sightings.ranks))
            case "signalled":
                self._note_signal(message.signalled)
            case "stored":
                self._note_stored(message.stored, sender)
            case "recalled":
                self._recalling.note(sender, message.recalled)
            case "persisted" if self._closing:
                self._closing.note(sender, message.persisted)

    def tick(self) -> None:
        now = self.now
        waited = 0.0 if self._incident_began is None else now - self._incident_began
        ending = self._ending or self._stop
        if ending and self.state is not State.ENDED and now > ending.deadline:
            self.end(*ending.outcome(pb.Written(), failed=True, in_time=False), ending.culprit)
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
            self._await_hosts()

    # Hosts

    def note_seated(self, seat: Seat) -> None:
        for rank in self._ranks_on(seat):
            rank.move_to(seat.host.hello)
            rank.become(Status.VACANT, self.now)
        self._sourcing.forget_answers()
        if self._job.uses_api:
            self._start(self._ranks_on(seat))
        elif not self._hosts.vacancies:
            self._start(self.ranks.values())

    def note_lost(self, seat: Seat, why: str) -> None:
        ranks = self._ranks_on(seat)
        finished = (self.state is State.RELEASED or not self._job.uses_api) and self._exited.issuperset(seat.ranks)
        if self._closing:
            self._closing.begin()
        elif not (finished and not any(rank.exit_code for rank in ranks)):
            for rank in ranks:
                rank.become(Status.ABSENT, self.now)
            if not seat.host.retiring:
                self._note_symptom(self._loss_of(seat, why))
            self.note_absent(seat)

    def note_absent(self, seat: Seat) -> None:
        for rank in self._ranks_on(seat) if self.state in (State.GATHERING, State.RELEASED) else ():
            if rank.status is not Status.VACANT or not self._ending:
                rank.become(Status.ABSENT, self.now)
                self._halted(rank, 0)
                self._round.fall_back(rank.number)
                (self._exited.add if self.state is State.RELEASED else self._exited.discard)(rank.number)
        if self.state is State.GATHERING:
            self._sourcing.forget_answers()
            self._stand_in_for_lost_hosts()

    def _stand_in_for_lost_hosts(self) -> None:
        """At the job's end a buddy reports for them, from what it was sent."""
        for seat in self._hosts.vacancies if self._ending else ():
            buddy = self._hosts.speaker(seat.ranks.start)
            for rank in self._ranks_on(seat):
                rank.become(Status.VACANT if buddy else Status.ABSENT, self.now)
                rank.ready = pb.Ready()
                self._halted(rank, 0)
                self._round.fall_back(rank.number) if buddy else self._round.reach(rank.number, pb.CLEAN)
            if buddy:
                self._out.order(agents=[buddy], ranks=seat.ranks, stand_in=pb.StandIn())

    def _await_hosts(self) -> None:
        for seat in () if self.is_ending else self._hosts.vacancies:
            overdue = seat.vacant_since is not None and 0 <= self.arrival_seconds < self.now - seat.vacant_since
            if overdue and self.ranks[seat.ranks.start].status is Status.ABSENT:
                why = f"no host took {rank_list(seat.ranks)} in {self.arrival_seconds:g} s (--cluster_time_out)"
                return self._give_up(GiveUp(why, resumable=True), self._loss_of(seat, "did not come back"))
        return None

    def _loss_of(self, seat: Seat, why: str) -> Symptom:
        rank, message = self.ranks[seat.ranks.start], f"host {seat.host}, with {rank_list(seat.ranks)}, {why}"
        return Symptom(
            rank, pb.Fault(kind="host", step=max(rank.health.step, self._committed_steps), message=message), dead=True
        )

    def _ranks_on(self, seat: Seat) -> list[Rank]:
        return [self.ranks[number] for number in seat.ranks]

    def _gather_ranks(self) -> None:
        for seat in self._hosts.seats:
            for number in seat.ranks:
                self.ranks[number] = Rank(number)
                self.ranks[number].move_to(seat.host.hello)
        self.state = State.GATHERING
        self._round = Round(self.ranks, self.generation, self.now)

    # From one controller to the next

    def memo(self, serial: int) -> pb.Memo:
        tally = pb.Tally(faults=self._watch.timetable.faults, committed_steps=self._committed_steps)
        self._budget.write(tally)
        self._goodput.write(tally, self.now)
        ending = self._ending or self._stop
        return pb.Memo(
            serial=serial,
            job=self._job,
            restarts=self._restarts,
            trained=self._trained,
            incident=self._incident,
            going_back=self._sourcing.going_back,
            rolling_back=self._sourcing.rolling_back,
            released=self._released,
            pause_wanted=self._desk.pause_wanted,
            tally=tally,
            ending=ending.as_closure() if ending and ending.exit_code else None,
        )

    def take_over(self, newest: pb.Recollection) -> None:
        """A job at work is left alone. A recovery starts over, since hosts may have had different orders of it."""
        memo, known = newest.memo, [host.hello.recollection for host in self._hosts.attached.values()]
        self._out.generation = max(recollection.generation for recollection in (newest, *known))
        self._gather_ranks()
        self._restarts, self._trained, self._released = memo.restarts, memo.trained, memo.released
        self._sourcing.going_back, self._sourcing.rolling_back = memo.going_back, memo.rolling_back
        self._desk.pause_wanted = memo.pause_wanted
        self._watch.timetable.faults, self._committed_steps = memo.tally.faults, memo.tally.committed_steps
        self._budget.read(memo.tally)
        self._goodput.read(memo.tally, self.now - newest.memo_age_seconds)
        self._arrivals = Arrivals(self.arrival_seconds, self.now)
        standings = {number: standing for recollection in known for number, standing in recollection.ranks.items()}
        for rank in self.ranks.values():
            rank.become(STATUS_OF[standings[rank.number]] if rank.number in standings else Status.ABSENT, self.now)
        if memo.HasField("incident"):
            self._incident, self._incident_began = memo.incident, self.now - newest.memo_age_seconds
        formed = {recollection.formed if recollection.HasField("formed") else None for recollection in known}
        if memo.released:
            self.state = State.RELEASED
            self._out.order(release=pb.Release())
        elif formed == {self.generation} and memo.tally.HasField("elapsed_seconds") and not self._incident:
            self.state = State.WORKING
            self._round.close()
            self._desk.note_forming(self._committed_steps)
        elif self._job.uses_api and (formed != {None} or self.generation):
            self._stop_all()
            self._round.unhalted &= standings.keys()
            self._round.inquiry.is_solved = self._incident is not None
        if memo.HasField("ending") and not memo.released:
            closure = memo.ending
            culprit = Symptom(self.ranks[closure.rank], closure.fault) if closure.HasField("fault") else None
            self._save_and_end(Ending(closure.exit_code, closure.reason, culprit))
        elif self.state is State.GATHERING and (self._job.uses_api or not self._hosts.vacancies):
            # A script without the API starts whole; the same goes if only some hosts have had that order.
            behind = any(recollection.generation < self.generation for recollection in known) and not self._job.uses_api
            unstarted = (Status.VACANT, Status.EXITED) if self._incident else (Status.VACANT,)
            self._start(rank for rank in self.ranks.values() if behind or rank.status in unstarted)

    # What agents and workers say

    def _note_health(self, healths: Iterable[pb.Health]) -> None:
        for health in healths:
            if not self.ranks[health.rank].looked:  # the steps since the last memo went to the last controller
                self._committed_steps = max(self._committed_steps, health.step * self.begun)
            self.ranks[health.rank].note_health(health, self.now)
            self._budget.note_mark(health.mark)
            if health.steps and (new := health.steps[-1].step + 1 - self._committed_steps) > 0:
                self._committed_steps += new
                self._goodput.steps += min(new, len(health.steps))

    def _note_sightings(self, sightings: Iterable[pb.Sighting]) -> None:
        for sighting in sightings:
            if self.ranks[sighting.rank].status in (Status.BOOTING, Status.WORKING):
                self.ranks[sighting.rank].note_sighting(sighting, self.now)
        if self._out.looking:
            return
        if self._inquest:
            self._pursue(self._inquest)
        elif self.state is State.GATHERING:
            self._await_arrivals()
        elif self.state is State.WORKING:
            for symptom in self._watch.after_look(self.ranks.values()):
                self._note_symptom(symptom)

    def _note_stored(self, stored: pb.Stored, sender: str) -> None:
        if stored.on_disk and not stored.error:
            self._published[sender] = pb.Written(mark=stored.mark, step=stored.step, path=stored.path)
        self._watch.timetable.note_stored(stored)
        self._desk.note_stored(stored)
        if not stored.error:
            self._budget.note_good_snapshot(stored.mark)

    def _note_report(self, rank: Rank, report: pb.Report) -> None:
        body = report.WhichOneof("body")
        if rank.status is Status.ABSENT or (rank.status is Status.ORDERED and body != "started"):
            return
        if rank.status is Status.VACANT and not (body == "halted" or report.ready.stand_in):
            return
        # These are about the process, so they hold whatever its generation.
        if body == "started":
            rank.become(Status.BOOTING, self.now)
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
                rank.become(Status.READY, self.now)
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
        rank.become(Status.EXITED, self.now)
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
            self._incident_began = self.now
        if self.state is State.WORKING:
            self._stop_all()
        elif opens_round:
            self._round.restart_clock(self.now)
        inquiry = self._round.inquiry
        if self._job.uses_api and (opens_round or inquiry.is_relapse(symptom)):
            self._round.out_of_budget = self._budget.spend(self._max_restarts)
        if inquiry.accuse(symptom):
            self._blame(symptom)
        elif self._job.uses_api and self.state is State.GATHERING and symptom.needs_new_process:
            self._start([symptom.rank])
        elif not self._job.uses_api and not self._inquest:
            self._inquest = Inquest(symptom, self.now)

    def _stop_all(self) -> None:
        self.state = State.GATHERING
        self._round = Round(self.ranks, self.generation, self.now)
        self._round.unhalted.update(self.ranks)
        self._out.generation += 1
        self._goodput.halt(self.now)
        self._returned.clear()
        self._desk.note_broken()
        self._watch.note_broken()
        self._sourcing.forget_answers()
        for rank in self.ranks.values():
            if rank.status is Status.WORKING:
                rank.become(Status.STOPPING, self.now)
        self._out.order(stop=pb.Stop())

    def _blame(self, symptom: Symptom, replaced: bool = False) -> None:
        self._incident, self._inquest = symptom.incident(), None
        remedy = self._remedy_for(symptom)
        fatal = isinstance(remedy, GiveUp)
        self._out.order(
            notice=notices.fault(symptom, self._goodput.begun, fatal), generation=self._round.struck_generation
        )
        self._watch.timetable.faults += 1
        self.device_faults += [symptom.rank.number] * (symptom.fault.kind == "device")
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
        if symptom.fault.kind == "host" and not (self.begun or self._arrivals.complete):
            return Remedy.REPLACE  # nothing has run yet, so this is only a late arrival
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
        elif inquest.is_over(self.ranks.values(), self.now):
            self._conclude()
        elif not self._out.looking and inquest.take_turn_to_look(self.now):
            self._out.look(all_stacks=inquest.first.fault.waited)

    def _restart_whole(self) -> None:
        self._out.generation += 1
        self._restarts += 1
        self._incident_began = self._incident = None
        self._round = Round(self.ranks, self.generation, self.now)
        if self._restarts <= self._max_restarts:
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
        match self._arrivals.judge(ranks, self.now):
            case Symptom() as symptom:
                return self._blame(symptom)
            case Reminder(text, rank):
                self._out.announce(notices.warning(text, rank=rank))
        some_ready = any(rank.status is Status.READY for rank in ranks)
        if not (self._job.dry_run or self._out.looking) and self._arrivals.take_turn_to_look(ranks, self.now):
            self._out.look(all_stacks=some_ready or bool(self._exited))
        if self._arrivals.complete and not (self.generation or some_ready):
            self._job.uses_api = False  # the script names the API, but has formed a group of its own
        return None

    def _replace_bystander(self, rank: Rank, why: str) -> None:
        if not self._ending:
            self._out.announce(notices.replaced_bystander(rank, why))
        self._start([rank])

    # Moving on

    def advance(self) -> None:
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
            for stage, seconds in round_.finished_stages(self.now, formed=self.state is State.WORKING):
                self._stage_finished(stage, seconds)
        if self.state is State.WORKING:
            self._serve_the_desk()
        if self.state is State.WORKING and len(self._returned) == len(self.ranks):
            self.state, self._released = State.RELEASED, True
            self._round = Round(self.ranks, self.generation, self.now)
            self._goodput.finish(self.now)
            self._out.order(release=pb.Release())
        if self.state is not State.ENDED and not self._ending and self.ranks and len(self._exited) == len(self.ranks):
            self._all_exited()
        if self.state is State.PERSISTING and (closing := self._closing) and closing.advance(self._published):
            assert self._ending
            self.end(*self._ending.outcome(closing.written, closing.failed, in_time=True), self._ending.culprit)

    def _form(self) -> None:
        if self._ending:
            self._persist(self._ending, newest=True, last=self._sourcing.from_ranks(self.ranks.values(), quietly=True))
            return
        if (plan := self._sourcing.plan(self.ranks.values())) is None:
            return
        if problem := self._sourcing.problem:
            if not self.begun:
                self.end(2, f"--checkpoint_dir: {problem}")
                return
            self._out.announce(notices.warning(problem))
        if self._trained and (ahead := self._sourcing.too_far_ahead(self.ranks.values(), plan)):
            self._start(ahead)
            return
        self._trained = plan.mark > 0
        self.state, self._plan = State.WORKING, plan
        for rank in self.ranks.values():
            rank.become(Status.WORKING, self.now)
        if plan.source == "checkpoint" and not self.begun:
            self._out.announce(notices.resumed_from(plan))
        if plan.outvoted:
            self._out.announce(notices.outvoted(plan))
        host = self.ranks[0]
        form = pb.Form(
            peers=[pb.Endpoint(address=rank.address, port=rank.ready.peer_port) for rank in self.ranks.values()],
            store_port=host.ready.store_port,
            store_rank=host.number,
            mark=plan.mark,
            transfers=plan.transfers,
            incident=self._incident,
            skipped_steps=self._budget.skipped_steps,
            saved=plan.saved,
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
            seconds = self.now - self._incident_began
            self._out.announce(notices.recovered(self._plan, lost, seconds, self._round.setup_seconds))
        self._goodput.resume(self.now, lost)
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

    def obey(self, command: pb.Command) -> None:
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
            self._goodput.halt(self.now)
        elif was_paused:
            self._goodput.resume(self.now)

    def _note_signal(self, signalled: pb.Signalled) -> None:
        stop = Ending.for_signal(signalled, self.now)
        if not (signalled.HasField("save_seconds") and self._job.uses_api):
            self.end(stop.code_if_unsaved, stop.reason)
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
            self.end(RESUMABLE, f"{stop.reason}, before the first step")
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
        self._stand_in_for_lost_hosts()

    def _persist(self, ending: Ending, newest: bool = False, last: Plan | None = None) -> None:
        if self._goodput.begun:
            self._goodput.finish(self.now)
            self.state, self._ending = State.PERSISTING, ending
            ending.deadline = min(ending.deadline, self.now + PERSIST_SECONDS)
            self._closing = Closing(self._recalling, self._out, newest, self._job.schedule.final_checkpoint)
            salvage = None
            if last and last.mark > max((written.mark for written in self._published.values()), default=0):
                salvage = pb.Salvage(mark=last.mark, step=last.step, transfers=last.transfers, writers=last.writers)
            self._closing.begin(salvage)
        else:
            self.end(ending.exit_code, ending.reason, ending.culprit)

    # Orders

    @property
    def _max_restarts(self) -> int:
        if self._job.HasField("max_restarts"):
            return self._job.max_restarts
        return DEFAULT_MAX_RESTARTS if self._job.uses_api else 0

    def _start(self, ranks: Iterable[Rank]) -> None:
        """At the job's end no process starts: the agent reports for the rank, from the memory that it left."""
        hold = not self._job.uses_api and bool(self._hosts.vacancies)  # they would wait for a group that cannot form
        numbers, status = [], Status.VACANT if self._ending or hold else Status.ORDERED
        for rank in ranks:
            if rank.status not in (Status.ORDERED, Status.ABSENT, status) and self.state is not State.PERSISTING:
                rank.become(status, self.now)
                self._exited.discard(rank.number)
                self._round.fall_back(rank.number)
                numbers.append(rank.number)
        if numbers and self._ending:
            self._out.order(ranks=numbers, stand_in=pb.StandIn())
        elif numbers:
            self._arrivals, first = Arrivals(self.arrival_seconds, self.now), self._hosts.seats[0].host
            store = pb.Endpoint(address=first.hello.address, port=first.store_port)
            start = pb.Start(restart_count=self._restarts, max_restarts=self._max_restarts, store=store, hold=hold)
            self._out.order(ranks=numbers, start=start)

    def end(self, exit_code: int, why: str, culprit: Symptom | None = None) -> None:
        self.state = State.ENDED
        cause, timetable = notices.cause(culprit) if culprit else "", self._watch.timetable
        ended = notices.job_ended(exit_code, why, cause, self._goodput.share(self.now), self.ranks.values())
        end = pb.End(exit_code=exit_code, history=self._job.history)
        end.saved.CopyFrom(self._closing.written if self._closing else pb.Written())
        end.out_of_time = self.now > (self._ending or self._stop or Ending(0, "")).deadline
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
