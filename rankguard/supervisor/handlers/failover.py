"""From one controller to the next: the controller state that agents keep, and the job as it is rebuilt from that."""

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import STATUS_OF, Status
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.detect.startup_wait import StartupWait
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.shutdown import Shutdown
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.pending_end import PendingEnd
from rankguard.supervisor.job.state import JobState, State


class Failover:
    def __init__(
        self,
        run: JobState,
        processes: RankProcesses,
        shutdown: Shutdown,
        command_queue: CommandQueue,
        state_source: StateSource,
    ) -> None:
        self._run = run
        self._processes = processes
        self._shutdown = shutdown
        self._command_queue = command_queue
        self._state_source = state_source

    def controller_state(self, serial: int) -> pb.ControllerState:
        run = self._run
        counters = pb.Counters(faults=run.watch.save_schedule.faults, committed_steps=run.committed_steps)
        run.budget.write(counters)
        run.goodput.write(counters, run.now)
        ending = run.ending or run.stop
        return pb.ControllerState(
            serial=serial,
            job=run.job,
            restarts=run.restarts,
            trained=run.trained,
            incident=run.incident,
            going_back=self._state_source.going_back,
            rolling_back=self._state_source.rolling_back,
            formed=self._state_source.formed,
            released=run.released,
            pause_wanted=self._command_queue.pause_wanted,
            counters=counters,
            device_faults=run.hosts.device_faults,
            incident_history=run.incident_history.moved_by(-run.now),
            ending=ending.as_message() if ending and ending.exit_code else None,
        )

    def take_over(self, newest: pb.FailoverRecord) -> None:
        """A job at work is left alone. A recovery starts over, since hosts may have had different orders of it."""
        run = self._run
        controller_state, known = (
            newest.controller_state,
            [host.hello.failover_record for host in run.hosts.attached.values()],
        )
        run.out.generation = max(failover_record.generation for failover_record in (newest, *known))
        run.gather_ranks()
        run.restarts, run.trained, run.released = (
            controller_state.restarts,
            controller_state.trained,
            controller_state.released,
        )
        self._state_source.going_back, self._state_source.rolling_back = (
            controller_state.going_back,
            controller_state.rolling_back,
        )
        self._state_source.formed = controller_state.formed if controller_state.HasField("formed") else None
        for generation in {failover_record.resumed for failover_record in known if failover_record.HasField("resumed")}:
            self._state_source.note_resumed(generation)
        self._command_queue.pause_wanted = controller_state.pause_wanted
        run.watch.save_schedule.faults, run.committed_steps = (
            controller_state.counters.faults,
            controller_state.counters.committed_steps,
        )
        run.budget.read(controller_state.counters)
        run.hosts.device_faults.update(dict(controller_state.device_faults))
        run.goodput.read(controller_state.counters, run.now - newest.controller_state_age_seconds)
        run.incident_history.inherit(controller_state.incident_history, run.now - newest.controller_state_age_seconds)
        run.startup_wait = StartupWait(run.arrival_seconds, run.now)
        standings = {
            number: process_state
            for failover_record in known
            for number, process_state in failover_record.ranks.items()
        }
        for slot in run.hosts.slots:
            for rank in run.ranks_on(slot):  # a host may not have heard that it has the slot
                process_state = standings.get(rank.number, pb.UNSTARTED)
                rank.become(Status.ABSENT if slot.vacant else STATUS_OF[process_state], run.now)
        if controller_state.HasField("incident"):
            run.incident, run.incident_began = controller_state.incident, run.now - newest.controller_state_age_seconds
        formed = {failover_record.formed if failover_record.HasField("formed") else None for failover_record in known}
        if controller_state.released:
            run.state = State.RELEASED
            run.out.order(release=pb.Release())
        elif formed == {run.generation} and controller_state.counters.HasField("elapsed_seconds") and not run.incident:
            run.state = State.WORKING
            run.round.close()
            self._command_queue.note_forming(run.committed_steps)
        elif run.job.uses_api and (formed != {None} or run.generation):
            self._processes.stop_all()
            run.round.unhalted &= standings.keys()
            run.round.root_cause.is_solved = run.incident is not None
            run.round.root_cause.stop_came_first = True
        if controller_state.HasField("ending") and not controller_state.released:
            decision = controller_state.ending
            culprit = Symptom(run.ranks[decision.rank], decision.fault) if decision.HasField("fault") else None
            for rank in run.ranks.values():
                if rank.status is Status.VACANT:  # its agent stood in for the last controller, and must again
                    rank.become(Status.EXITED, run.now)
            self._shutdown.save_and_end(PendingEnd(decision.exit_code, decision.reason, culprit))
        elif run.state is State.GATHERING and (run.job.uses_api or not run.hosts.vacant_slots):
            # A script without the API starts whole; the same goes if only some hosts have had that order.
            behind = (
                any(failover_record.generation < run.generation for failover_record in known) and not run.job.uses_api
            )
            unstarted = (Status.VACANT, Status.EXITED) if run.incident else (Status.VACANT,)
            self._processes.start(rank for rank in run.ranks.values() if behind or rank.status in unstarted)
