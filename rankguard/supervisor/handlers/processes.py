"""Starts, stops and replaces the ranks' processes."""

from collections.abc import Iterable

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import notices
from rankguard.supervisor.cluster.ranks import Rank, RankStatus
from rankguard.supervisor.detect.startup_wait import StartupWait
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.job.state_machine import JobState, JobTrigger

_CLEAN_SECONDS = 600.0  # for a stopping rank that is alive to report Ready


class RankProcesses:
    def __init__(self, job: JobContext, queue: CommandQueue, source: StateSource) -> None:
        self._job = job
        self._queue = queue
        self._source = source

    def start(self, ranks: Iterable[Rank]) -> None:
        """At the job's end no process starts: the agent reports for the rank, from the memory that it left."""
        job = self._job
        if job.state is JobState.SAVING:
            return
        # With a host missing, the ranks of a script without the API would wait for a group that cannot form.
        kill_only = not job.spec.uses_api and bool(job.hosts.vacant_slots)
        status = RankStatus.NO_PROCESS if job.pending_end or kill_only else RankStatus.ORDERED
        numbers = []
        for rank in ranks:
            if rank.status not in (RankStatus.ORDERED, RankStatus.NO_HOST, status):
                rank.set_status(status, job.now)
                job.exited.discard(rank.number)
                job.note_process_gone(rank)
                numbers.append(rank.number)
        if not numbers:
            return
        if job.pending_end:
            job.outbox.order(ranks=numbers, report_from_memory=pb.ReportFromMemory())
            return
        job.startup_wait = StartupWait(job.arrival_seconds, job.now)
        first_host = job.hosts.slots[0].host
        store = pb.Endpoint(address=first_host.hello.address, port=first_host.store_port)
        start = pb.Start(restart_count=job.restarts, max_restarts=job.max_restarts, store=store, kill_only=kill_only)
        start.rejoins = job.spec.uses_api and (
            job.generation > job.restarts or any(rank.status is RankStatus.READY for rank in job.ranks.values())
        )
        job.outbox.order(ranks=numbers, start=start)

    def stop_all(self, trigger: JobTrigger) -> None:
        """Ends the generation, and opens a round of recovery."""
        job = self._job
        job.step_stats.announce(job.now)
        job.fire(trigger)
        job.open_round()
        job.round.unhalted.update(job.ranks)
        job.outbox.generation = max(job.generation, job.outbox.highest_generation_seen) + 1
        job.goodput.halt(job.now)
        job.returned.clear()
        job.periodic_checks.note_group_stopped()
        self._queue.note_group_stopped()
        self._source.forget_answers()
        for rank in job.ranks.values():
            if rank.status is RankStatus.WORKING:
                rank.set_status(RankStatus.STOPPING, job.now)
        job.outbox.order(stop=pb.Stop())

    def restart_script(self) -> None:
        """The only recovery that a script without the API has."""
        job = self._job
        job.outbox.generation += 1
        job.restarts += 1
        job.close_incident()
        job.open_round()
        if job.restarts <= job.max_restarts:
            job.outbox.announce(notices.script_restarted(job.restarts, job.max_restarts))
        self.start(job.ranks.values())

    def replace_bystander(self, rank: Rank, why: str) -> None:
        if not self._job.pending_end:
            self._job.outbox.announce(notices.replaced_bystander(rank, why))
        self.start([rank])

    def replace_unresponsive(self) -> None:
        job = self._job
        # A silent rank may only be holding the GIL. If it has the last copy, it is worth the longer wait.
        donor_left = not job.trained or any(rank.may_donate and not rank.silent for rank in job.ranks.values())
        limit = job.pending_end.clean_seconds if job.pending_end else _CLEAN_SECONDS
        for rank in job.ranks.values():
            overdue = (rank.silent and donor_left) or rank.health_at - rank.status_since > limit
            if rank.status is RankStatus.STOPPING and overdue:
                self.replace_bystander(rank, "did not answer the order to stop")

    def ask_buddies_to_report(self) -> None:
        """At the job's end, the buddy of a lost host reports for its ranks, from the state that it was sent."""
        job = self._job
        if not job.pending_end:
            return
        for slot in job.hosts.vacant_slots:
            buddy = job.hosts.agent_for(slot.ranks.start)
            for rank in job.ranks_on(slot):
                rank.ready = pb.Ready()
                job.note_halted(rank, 0)
                if buddy:
                    rank.set_status(RankStatus.NO_PROCESS, job.now)
                    job.note_process_gone(rank)
                else:
                    rank.set_status(RankStatus.NO_HOST, job.now)
                    job.round.note_stage_done(rank.number, pb.CLEAN)
            if buddy:
                job.outbox.order(agents=[buddy], ranks=slot.ranks, report_from_memory=pb.ReportFromMemory())
