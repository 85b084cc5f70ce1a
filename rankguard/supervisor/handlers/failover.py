"""From one controller to the next: the memo that agents keep, and the job as it is rebuilt from that."""

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import STATUS_OF, Status
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.detect.startup_wait import Arrivals
from rankguard.supervisor.handlers.command_queue import Desk
from rankguard.supervisor.handlers.processes import Crew
from rankguard.supervisor.handlers.shutdown import Finale
from rankguard.supervisor.handlers.state_source import Sourcing
from rankguard.supervisor.job.pending_end import Ending
from rankguard.supervisor.job.state import Run, State


class Succession:
    def __init__(self, run: Run, crew: Crew, finale: Finale, desk: Desk, sourcing: Sourcing) -> None:
        self._run = run
        self._crew = crew
        self._finale = finale
        self._desk = desk
        self._sourcing = sourcing

    def memo(self, serial: int) -> pb.Memo:
        run = self._run
        tally = pb.Tally(faults=run.watch.timetable.faults, committed_steps=run.committed_steps)
        run.budget.write(tally)
        run.goodput.write(tally, run.now)
        ending = run.ending or run.stop
        return pb.Memo(
            serial=serial,
            job=run.job,
            restarts=run.restarts,
            trained=run.trained,
            incident=run.incident,
            going_back=self._sourcing.going_back,
            rolling_back=self._sourcing.rolling_back,
            formed=self._sourcing.formed,
            released=run.released,
            pause_wanted=self._desk.pause_wanted,
            tally=tally,
            device_faults=run.hosts.device_faults,
            annals=run.annals.moved_by(-run.now),
            ending=ending.as_closure() if ending and ending.exit_code else None,
        )

    def take_over(self, newest: pb.Recollection) -> None:
        """A job at work is left alone. A recovery starts over, since hosts may have had different orders of it."""
        run = self._run
        memo, known = newest.memo, [host.hello.recollection for host in run.hosts.attached.values()]
        run.out.generation = max(recollection.generation for recollection in (newest, *known))
        run.gather_ranks()
        run.restarts, run.trained, run.released = memo.restarts, memo.trained, memo.released
        self._sourcing.going_back, self._sourcing.rolling_back = memo.going_back, memo.rolling_back
        self._sourcing.formed = memo.formed if memo.HasField("formed") else None
        for generation in {recollection.resumed for recollection in known if recollection.HasField("resumed")}:
            self._sourcing.note_resumed(generation)
        self._desk.pause_wanted = memo.pause_wanted
        run.watch.timetable.faults, run.committed_steps = memo.tally.faults, memo.tally.committed_steps
        run.budget.read(memo.tally)
        run.hosts.device_faults.update(dict(memo.device_faults))
        run.goodput.read(memo.tally, run.now - newest.memo_age_seconds)
        run.annals.inherit(memo.annals, run.now - newest.memo_age_seconds)
        run.arrivals = Arrivals(run.arrival_seconds, run.now)
        standings = {number: standing for recollection in known for number, standing in recollection.ranks.items()}
        for seat in run.hosts.seats:
            for rank in run.ranks_on(seat):  # a host may not have heard that it has the seat
                standing = standings.get(rank.number, pb.UNSTARTED)
                rank.become(Status.ABSENT if seat.vacant else STATUS_OF[standing], run.now)
        if memo.HasField("incident"):
            run.incident, run.incident_began = memo.incident, run.now - newest.memo_age_seconds
        formed = {recollection.formed if recollection.HasField("formed") else None for recollection in known}
        if memo.released:
            run.state = State.RELEASED
            run.out.order(release=pb.Release())
        elif formed == {run.generation} and memo.tally.HasField("elapsed_seconds") and not run.incident:
            run.state = State.WORKING
            run.round.close()
            self._desk.note_forming(run.committed_steps)
        elif run.job.uses_api and (formed != {None} or run.generation):
            self._crew.stop_all()
            run.round.unhalted &= standings.keys()
            run.round.inquiry.is_solved = run.incident is not None
            run.round.inquiry.stop_came_first = True
        if memo.HasField("ending") and not memo.released:
            closure = memo.ending
            culprit = Symptom(run.ranks[closure.rank], closure.fault) if closure.HasField("fault") else None
            for rank in run.ranks.values():
                if rank.status is Status.VACANT:  # its agent stood in for the last controller, and must again
                    rank.become(Status.EXITED, run.now)
            self._finale.save_and_end(Ending(closure.exit_code, closure.reason, culprit))
        elif run.state is State.GATHERING and (run.job.uses_api or not run.hosts.vacancies):
            # A script without the API starts whole; the same goes if only some hosts have had that order.
            behind = any(recollection.generation < run.generation for recollection in known) and not run.job.uses_api
            unstarted = (Status.VACANT, Status.EXITED) if run.incident else (Status.VACANT,)
            self._crew.start(rank for rank in run.ranks.values() if behind or rank.status in unstarted)
