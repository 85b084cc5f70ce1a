"""Starts, stops and replaces the ranks' processes."""

from collections.abc import Iterable

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import events
from rankguard.supervisor.cluster.ranks import Rank, Status
from rankguard.supervisor.detect.startup_wait import StartupWait
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.recovery_round import RecoveryRound
from rankguard.supervisor.job.state import JobState, State

CLEAN_SECONDS = 600.0  # a stopping rank is alive, but never gets Ready


class RankProcesses:
    def __init__(self, run: JobState, command_queue: CommandQueue, state_source: StateSource) -> None:
        self._run = run
        self._command_queue = command_queue
        self._state_source = state_source

    def start(self, ranks: Iterable[Rank]) -> None:
        """At the job's end no process starts: the agent reports for the rank, from the memory that it left."""
        run = self._run
        hold = not run.job.uses_api and bool(run.hosts.vacant_slots)  # they would wait for a group that cannot form
        numbers, status = [], Status.VACANT if run.ending or hold else Status.ORDERED
        for rank in ranks:
            if rank.status not in (Status.ORDERED, Status.ABSENT, status) and run.state is not State.PERSISTING:
                rank.become(status, run.now)
                run.exited.discard(rank.number)
                run.round.fall_back(rank.number)
                numbers.append(rank.number)
        if numbers and run.ending:
            run.out.order(ranks=numbers, report_from_memory=pb.ReportFromMemory())
        elif numbers:
            run.startup_wait, first = StartupWait(run.arrival_seconds, run.now), run.hosts.slots[0].host
            store = pb.Endpoint(address=first.hello.address, port=first.store_port)
            start = pb.Start(restart_count=run.restarts, max_restarts=run.max_restarts, store=store, hold=hold)
            run.out.order(ranks=numbers, start=start)

    def stop_all(self) -> None:
        run = self._run
        run.step_stats.announce(run.now)
        run.state = State.GATHERING
        run.round = RecoveryRound(run.ranks, run.generation, run.now)
        run.round.unhalted.update(run.ranks)
        run.out.generation = max(run.generation, run.out.highest_heard) + 1
        run.goodput.halt(run.now)
        run.returned.clear()
        self._command_queue.note_broken()
        run.watch.note_broken()
        self._state_source.forget_answers()
        for rank in run.ranks.values():
            if rank.status is Status.WORKING:
                rank.become(Status.STOPPING, run.now)
        run.out.order(stop=pb.Stop())

    def restart_whole(self) -> None:
        run = self._run
        run.out.generation += 1
        run.restarts += 1
        run.incident_began = run.incident = None
        run.round = RecoveryRound(run.ranks, run.generation, run.now)
        if run.restarts <= run.max_restarts:
            run.out.announce(events.restarted_whole(run.restarts, run.max_restarts))
        self.start(run.ranks.values())

    def replace_bystander(self, rank: Rank, why: str) -> None:
        if not self._run.ending:
            self._run.out.announce(events.replaced_bystander(rank, why))
        self.start([rank])

    def chase_stoppers(self) -> None:
        run = self._run
        # A silent rank may only be holding the GIL. If it has the last copy, it is worth the longer wait.
        donor_left = not run.trained or any(rank.may_donate and not rank.silent for rank in run.ranks.values())
        hang_timeouts = run.ending.clean_seconds if run.ending else CLEAN_SECONDS
        for rank in run.ranks.values():
            overdue = (rank.silent and donor_left) or rank.looked - rank.since > hang_timeouts
            if rank.status is Status.STOPPING and overdue:
                self.replace_bystander(rank, "did not answer the order to stop")

    def stand_in_for_lost_hosts(self) -> None:
        """At the job's end a buddy reports for them, from what it was sent."""
        run = self._run
        for slot in run.hosts.vacant_slots if run.ending else ():
            buddy = run.hosts.speaker(slot.ranks.start)
            for rank in run.ranks_on(slot):
                rank.become(Status.VACANT if buddy else Status.ABSENT, run.now)
                rank.ready = pb.Ready()
                run.note_halted(rank, 0)
                run.round.fall_back(rank.number) if buddy else run.round.reach(rank.number, pb.CLEAN)
            if buddy:
                run.out.order(agents=[buddy], ranks=slot.ranks, report_from_memory=pb.ReportFromMemory())
