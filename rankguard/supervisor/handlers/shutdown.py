"""Takes a job to its end: gathers the ranks, waits for the last save, and gives the verdict."""

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import RESUMABLE
from rankguard.supervisor import events
from rankguard.supervisor.cluster.ranks import Status
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.handlers.command_queue import Desk
from rankguard.supervisor.handlers.final_save import Closing
from rankguard.supervisor.handlers.processes import Crew
from rankguard.supervisor.handlers.state_source import Recalling
from rankguard.supervisor.job.pending_end import PERSIST_SECONDS, Ending
from rankguard.supervisor.job.state import Run, State
from rankguard.supervisor.policy.remedies import GiveUp
from rankguard.supervisor.policy.repair_plan import Plan


class Finale:
    def __init__(self, run: Run, crew: Crew, desk: Desk, recalling: Recalling) -> None:
        self._run = run
        self._crew = crew
        self._desk = desk
        self._recalling = recalling
        self._closing: Closing | None = None
        self._published: dict[str, pb.Written] = {}  # by agent

    @property
    def is_closing(self) -> bool:
        return self._closing is not None

    def close_again(self) -> None:
        """A host is lost, so what the agents have answered no longer holds."""
        assert self._closing
        self._closing.begin()

    def note_published(self, agent: str, written: pb.Written) -> None:
        self._published[agent] = written

    def note_persisted(self, agent: str, persisted: pb.Persisted) -> None:
        if self._closing:
            self._closing.note(agent, persisted)

    def give_up(self, why: GiveUp, culprit: Symptom) -> None:
        if "TTP" in self._run.job.modes and self._run.goodput.begun:
            self.save_and_end(Ending(RESUMABLE if why.resumable else 1, why.reason, culprit))
        else:
            self.persist(Ending(1, why.reason, culprit))

    def save_and_end(self, ending: Ending) -> None:
        """Gathers the ranks as for a recovery, but saves their state instead."""
        run = self._run
        run.ending = ending
        if run.state is State.WORKING:
            self._crew.stop_all()
        unfit = [rank for rank in run.ranks.values() if rank.status in (Status.BOOTING, Status.EXITED)]
        self._crew.start([*unfit, *([ending.culprit.rank] if ending.culprit and ending.culprit.fault.sticky else [])])
        self._crew.stand_in_for_lost_hosts()

    def persist(self, ending: Ending, newest: bool = False, last: Plan | None = None) -> None:
        run = self._run
        if run.goodput.begun:
            run.goodput.finish(run.now)
            run.state, run.ending = State.PERSISTING, ending
            ending.deadline = min(ending.deadline, run.now + PERSIST_SECONDS)
            self._closing = Closing(self._recalling, run.out, newest, run.job.schedule.final_checkpoint)
            salvage = None
            if last and last.mark > max((written.mark for written in self._published.values()), default=0):
                salvage = pb.Salvage(mark=last.mark, step=last.step, transfers=last.transfers, writers=last.writers)
            self._closing.begin(salvage)
        else:
            self.end(ending.exit_code, ending.reason, ending.culprit)

    def end_if_saved(self) -> None:
        run = self._run
        if run.state is State.PERSISTING and (closing := self._closing) and closing.advance(self._published):
            assert run.ending
            if run.hosts.vacancies and closing.written.mark and closing.written.step < run.committed_steps:
                run.out.announce(events.saved_less(closing.written.step, run.committed_steps))
            self.end(*run.ending.outcome(closing.written, closing.failed, in_time=True), run.ending.culprit)

    def end(self, exit_code: int, why: str, culprit: Symptom | None = None) -> None:
        run = self._run
        run.state = State.ENDED
        run.pace.announce(run.now)
        cause, timetable = events.cause(culprit) if culprit else "", run.watch.timetable
        ended = events.job_ended(exit_code, why, cause, run.goodput.share(run.now), run.ranks.values())
        end = pb.End(exit_code=exit_code, history=run.job.history)
        end.saved.CopyFrom(self._closing.written if self._closing else pb.Written())
        end.out_of_time = run.now > (run.ending or run.stop or Ending(0, "")).deadline
        end.history.faults += timetable.faults
        end.history.steps += run.goodput.steps
        if "ATO" in run.job.modes and (interval := timetable.advice(end.history, run.goodput.step_seconds)):
            run.out.announce(events.advice(interval, end.history))
        run.out.announce(ended)
        self._desk.close(exit_code, ended.sentence)
        if culprit:
            end.verdict[:] = events.verdict(culprit, run.knows_step, run.ranks.values(), run.round.inquiry.heard)
            end.cause.CopyFrom(culprit.fault)
            end.cause_exit_code = culprit.rank.exit_code if culprit.dead else 0
        run.out.order(end=end)
