"""Takes down what agents and workers say about their ranks."""

from collections.abc import Iterable

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import events
from rankguard.supervisor.cluster.ranks import Rank, Status
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.faults import FaultHandler
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.shutdown import Shutdown
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.pending_end import PendingEnd
from rankguard.supervisor.job.state import JobState, State


class Reports:
    def __init__(
        self,
        run: JobState,
        processes: RankProcesses,
        shutdown: Shutdown,
        fault_handler: FaultHandler,
        command_queue: CommandQueue,
        state_source: StateSource,
    ) -> None:
        self._run = run
        self._processes = processes
        self._shutdown = shutdown
        self._fault_handler = fault_handler
        self._command_queue = command_queue
        self._state_source = state_source
        self._advice_given: set[str] = set()

    def note_health(self, healths: Iterable[pb.Health]) -> None:
        run = self._run
        for health in healths:
            if not run.ranks[
                health.rank
            ].looked:  # the steps since the last controller state went to the last controller
                run.committed_steps = max(run.committed_steps, health.step * run.begun)
            run.ranks[health.rank].note_health(health, run.now)
            run.budget.note_commit(health.commit_index)
            if health.phase not in (pb.SETUP, pb.RECOVERY):  # the report of that may have gone to the last controller
                self._state_source.note_resumed(health.generation)
            if health.steps and (new := health.steps[-1].step + 1 - run.committed_steps) > 0:
                run.committed_steps += new
                run.goodput.steps += min(new, len(health.steps))
                run.step_stats.note(health.steps[-new:], run.now)

    def note_probe_results(self, probe_results: Iterable[pb.ProbeResult]) -> None:
        run = self._run
        for probe_result in probe_results:
            if run.ranks[probe_result.rank].status in (Status.BOOTING, Status.WORKING):
                run.ranks[probe_result.rank].note_probe_result(probe_result, run.now)
        if run.out.looking:
            return
        if self._fault_handler.culprit_search:
            self._fault_handler.pursue(self._fault_handler.culprit_search)
        elif run.state is State.GATHERING:
            self._fault_handler.await_arrivals()
        elif run.state is State.WORKING:
            for symptom in run.watch.after_look(run.ranks.values()):
                run.goodput.halt(max(rank.moved for rank in run.ranks.values()))  # no step was made since
                self._fault_handler.note_symptom(symptom)

    def note_stored(self, stored: pb.SaveResult, sender: str) -> None:
        if stored.on_disk and not stored.error:
            written = pb.WrittenCheckpoint(
                commit_index=stored.commit_index, step=stored.step, path=stored.path, destination=stored.destination
            )
            self._shutdown.note_published(sender, written)
        self._run.watch.save_schedule.note_stored(stored)
        if stored.on_disk or not stored.error:
            self._run.incident_history.note_stored(stored, self._run.now)
        self._command_queue.note_stored(stored)
        if not stored.error:
            self._run.budget.note_good_snapshot(stored.commit_index)

    def note_report(self, rank: Rank, report: pb.Report) -> None:
        run = self._run
        body = report.WhichOneof("body")
        if rank.status is Status.ABSENT or (rank.status is Status.ORDERED and body != "started"):
            return
        if rank.status is Status.VACANT and not (body == "halted" or report.ready.report_from_memory):
            return
        if report.stage_done.stage == pb.RESUME:
            self._state_source.note_resumed(report.generation)
        # These are about the process, so they hold whatever its generation.
        if body == "started":
            rank.become(Status.BOOTING, run.now)
            run.note_halted(rank, report.started.passed)
            run.out.announce(events.worker_started(rank, report.started.pid))
            if run.ending:
                self._processes.start([rank])
        elif body == "exited":
            self._note_exit(rank, report.exited)
        elif body == "fault":
            self._fault_handler.note_symptom(Symptom(rank, report.fault))
        elif body == "warning" and report.warning.text not in self._advice_given:
            self._advice_given.add(report.warning.text)
            run.out.announce(events.warning(report.warning.text, rank=rank.number))
        elif report.generation == run.generation:
            self._note_progress(rank, report)

    def _note_progress(self, rank: Rank, report: pb.Report) -> None:
        run = self._run
        match report.WhichOneof("body"):
            case "halted":
                run.note_halted(rank, report.halted.passed)
            case "stuck" if rank.status is Status.STOPPING and report.stuck.as_planned:
                self._processes.start([rank])
            case "stuck" if rank.status is Status.STOPPING:
                self._processes.replace_bystander(rank, "did not come out of its step in time")
            case "ready" if self._fault_handler.culprit_search:  # a rank failed before the job was known to use the API
                self._fault_handler.conclude()
            case "bad_state" if run.state is State.PERSISTING and run.ending and not run.ending.exit_code:
                run.ending = PendingEnd(1, "the last state is bad", Symptom(rank, report.bad_state))
            case "bad_state" if run.state in (State.WORKING, State.RELEASED):
                self._fault_handler.note_symptom(Symptom(rank, report.bad_state))
            case "paused":
                self._command_queue.note_paused(rank.number, report.paused)
            case "ready" if rank.status in (Status.BOOTING, Status.STOPPING, Status.VACANT):
                run.job.uses_api = True
                rank.become(Status.READY, run.now)
                rank.ready, rank.store_port = run.round.shared(report.ready), report.ready.store_port
                rank.endpoint = pb.Endpoint(address=rank.address, port=report.ready.peer_port)
                run.round.reach(rank.number, pb.CLEAN)
            case "stage_done" if report.stage_done.stage == pb.RESUME:
                run.round.resumed(report.stage_done.setup_seconds)
            case "stage_done":
                run.round.unprotected |= report.stage_done.unprotected
                run.round.reach(rank.number, report.stage_done.stage)
            case "finished":
                run.returned.add(rank.number)

    def _note_exit(self, rank: Rank, exited: pb.Exited) -> None:
        run = self._run
        never_entered = rank.status is Status.BOOTING and not run.generation
        expected = run.state is State.RELEASED or not run.job.uses_api or never_entered
        rank.become(Status.EXITED, run.now)
        rank.exit_code = exited.code
        run.exited.add(rank.number)
        for number in exited.ranks_with_same_error:
            run.round.root_cause.heard.setdefault(number, exited.fault)
        if exited.code or not expected:
            self._fault_handler.note_symptom(Symptom(rank, exited.fault, dead=True))
        run.note_halted(rank, exited.passed)
