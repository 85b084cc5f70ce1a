"""Records what agents and workers say about their ranks, and passes faults on."""

from collections.abc import Iterable

import xxhash

from rankguard.common import torch_versions
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import notices
from rankguard.supervisor.cluster.ranks import Rank, RankStatus
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.faults import FaultHandler
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.shutdown import ShutdownHandler
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.job.debugging import Debugging
from rankguard.supervisor.job.pending_end import PendingEnd
from rankguard.supervisor.job.state_machine import JobState, JobTrigger


class ReportHandler:
    def __init__(
        self,
        job: JobContext,
        processes: RankProcesses,
        shutdown: ShutdownHandler,
        faults: FaultHandler,
        queue: CommandQueue,
        source: StateSource,
    ) -> None:
        self._job = job
        self._processes = processes
        self._shutdown = shutdown
        self._faults = faults
        self._queue = queue
        self._source = source
        self._warnings_shown: set[str] = set()
        self._debugging = Debugging(job.outbox)

    def note_health(self, healths: Iterable[pb.Health]) -> None:
        job = self._job
        ranks = []
        for health in healths:
            rank = job.ranks[health.rank]
            ranks.append(rank)
            if not rank.health_at and job.training_began:
                # The steps since the last controller state were reported to the last controller.
                job.committed_steps = max(job.committed_steps, health.step)
            rank.note_health(health, job.now)
            job.budget.note_commit(health.commit_index)
            if health.phase not in (pb.SETUP, pb.RECOVERY):  # the report of that may have gone to the last controller
                self._source.note_resumed(health.generation)
            if health.steps and (new := health.steps[-1].step + 1 - job.committed_steps) > 0:
                job.committed_steps += new
                job.goodput.steps += min(new, len(health.steps))
                job.step_stats.note(health.steps[-new:], job.now)
        self._debugging.note(ranks, job.now)

    def note_probe_results(self, results: Iterable[pb.ProbeResult], sender: str) -> None:
        job = self._job
        for result in results:
            if job.ranks[result.rank].status in (RankStatus.BOOTING, RankStatus.WORKING):
                job.ranks[result.rank].note_probe_result(result, job.now)
        job.outbox.probing.discard(sender)
        if job.outbox.probing:
            return
        if self._faults.is_searching:
            self._faults.continue_search()
        elif job.waits_for_ranks:
            self._faults.check_startup()
        elif job.has_group:
            for symptom in job.periodic_checks.hung_ranks(job.ranks.values()):
                job.goodput.halt(max(rank.progress_at for rank in job.ranks.values()))  # no step was made since
                self._faults.note_symptom(symptom)

    def note_save_result(self, result: pb.SaveResult, sender: str) -> None:
        job = self._job
        if result.on_disk and not result.error:
            written = pb.WrittenCheckpoint(
                commit_index=result.commit_index, step=result.step, path=result.path, destination=result.destination
            )
            self._shutdown.note_published(sender, written)
        job.periodic_checks.save_schedule.note_save_result(result)
        if result.on_disk or not result.error:
            job.incident_history.note_save_result(result, job.now)
        self._queue.note_save_result(result)
        if not result.error:
            job.budget.note_good_snapshot(result.commit_index)

    def note_report(self, report: pb.Report) -> None:
        job = self._job
        rank = job.ranks[report.rank]
        # These two are about the script, so they count even from a process that is written off.
        if report.HasField("inexact"):
            job.exactness.note_for_all_recoveries(report.inexact.name)
        elif report.HasField("info"):
            self._show_once(report.info.text)
        if self._is_void(rank, report):
            return
        if report.stage_done.stage == pb.RESUME:
            self._source.note_resumed(report.generation)
        # The first four are about the process, so they hold whatever its generation.
        match report.WhichOneof("body"):
            case "started":
                self._note_start(rank, report.started)
            case "exited":
                self._note_exit(rank, report.exited)
            case "fault":
                self._faults.note_symptom(Symptom(rank, report.fault))
            case "warning" if report.warning.text not in self._warnings_shown:
                self._warnings_shown.add(report.warning.text)
                if torch_versions.is_warning(report.warning.text):
                    job.untested_torch = report.warning.text
                job.outbox.announce(notices.warning(report.warning.text, rank=rank.number))
            case _ if report.generation == job.generation:
                self._note_progress(rank, report)

    def _show_once(self, text: str) -> None:
        if (digest := xxhash.xxh3_64_intdigest(text.encode())) not in self._job.infos_shown:
            self._job.infos_shown.add(digest)
            self._job.outbox.announce(notices.info(text))

    def _is_void(self, rank: Rank, report: pb.Report) -> bool:
        """Whether it comes too late, or from a process that the controller has written off."""
        body = report.WhichOneof("body")
        if self._job.state is JobState.SAVING and body != "bad_state":
            return True
        if rank.status is RankStatus.ORDERED:
            return not report.HasField("started")
        if rank.status is RankStatus.NO_PROCESS:
            return not (body == "halted" or report.ready.report_from_memory)
        return rank.status is RankStatus.NO_HOST

    def _note_progress(self, rank: Rank, report: pb.Report) -> None:
        job = self._job
        match report.WhichOneof("body"):
            case "halted":
                job.note_halted(rank, report.halted.passed)
            case "stuck" if rank.status is RankStatus.STOPPING and report.stuck.as_planned:
                self._processes.start([rank])
            case "stuck" if rank.status is RankStatus.STOPPING:
                self._processes.replace_bystander(rank, "did not come out of its step in time")
            case "leaving" if job.has_group:
                self._processes.stop_all(JobTrigger.FAULT)
            case "ready" if self._faults.is_searching:  # a rank failed before the job was known to use the API
                self._faults.blame_a_suspect()
            case "ready" if rank.status in (RankStatus.BOOTING, RankStatus.STOPPING, RankStatus.NO_PROCESS):
                self._note_ready(rank, report.ready)
            case "stage_done" if report.stage_done.stage == pb.RESUME:
                job.round.inexact = list(report.stage_done.inexact)
                job.round.note_all_resumed(report.stage_done.setup_seconds)
            case "stage_done":
                job.round.unprotected |= report.stage_done.unprotected
                job.round.note_stage_done(rank.number, report.stage_done.stage)
            case "bad_state" if job.state is JobState.SAVING and job.pending_end and not job.pending_end.exit_code:
                job.pending_end = PendingEnd(1, "the last state is bad", Symptom(rank, report.bad_state))
            case "bad_state" if job.has_group or job.state is JobState.RELEASED:
                self._faults.note_symptom(Symptom(rank, report.bad_state))
            case "paused":
                self._queue.note_paused(rank.number, report.paused)
            case "finished":
                job.returned.add(rank.number)

    def _note_start(self, rank: Rank, started: pb.Started) -> None:
        job = self._job
        rank.set_status(RankStatus.BOOTING, job.now)
        job.note_halted(rank, started.passed)
        job.outbox.announce(notices.worker_started(rank, started.pid))
        if job.pending_end:
            self._processes.start([rank])

    def _note_ready(self, rank: Rank, ready: pb.Ready) -> None:
        job = self._job
        job.set_uses_api(True)
        rank.set_status(RankStatus.READY, job.now)
        rank.ready = job.round.deduplicate(ready)
        rank.store_port = ready.store_port
        rank.endpoint = pb.Endpoint(address=rank.address, port=ready.peer_port)
        job.round.note_stage_done(rank.number, pb.CLEAN)

    def _note_exit(self, rank: Rank, exited: pb.Exited) -> None:
        job = self._job
        never_entered = rank.status is RankStatus.BOOTING and not job.generation
        expected = job.state in (JobState.RELEASED, JobState.RUNNING_WITHOUT_API) or never_entered
        rank.set_status(RankStatus.EXITED, job.now)
        rank.exit_code = exited.code
        job.exited.add(rank.number)
        for number in exited.ranks_with_same_error:
            job.round.root_cause.first_faults.setdefault(number, exited.fault)
        if exited.code or not expected:
            self._faults.note_symptom(Symptom(rank, exited.fault, dead=True))
        job.note_halted(rank, exited.passed)
