"""Controller failover: writes the controller state that the agents keep, and rebuilds a running job from it."""

from collections.abc import Callable, Sequence

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import MOST_REMEMBERED
from rankguard.supervisor import notices
from rankguard.supervisor.cluster.hosts import Slot
from rankguard.supervisor.cluster.ranks import STATUS_OF, RankStatus
from rankguard.supervisor.cluster.reconnects import Reconnects
from rankguard.supervisor.detect.root_cause import Symptom
from rankguard.supervisor.detect.startup_wait import StartupWait
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.host_replacement import HostReplacement
from rankguard.supervisor.handlers.membership import MembershipHandler
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.shutdown import ShutdownHandler
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.job.pending_end import PendingEnd
from rankguard.supervisor.job.state_machine import JobTrigger


class FailoverHandler:
    def __init__(
        self,
        job: JobContext,
        processes: RankProcesses,
        shutdown: ShutdownHandler,
        replacement: HostReplacement,
        membership: MembershipHandler,
        queue: CommandQueue,
        source: StateSource,
    ) -> None:
        self._job = job
        self._processes = processes
        self._shutdown = shutdown
        self._replacement = replacement
        self._membership = membership
        self._queue = queue
        self._source = source
        self._serial = 0
        self._last_silent_facts = self._silent_facts()

    # For the next controller

    def take_silent_changes(self) -> bool:
        """Whether the controller state has changed since the last call, in a way that no order shows."""
        job = self._job
        facts = self._silent_facts()
        has_changed = facts != self._last_silent_facts or job.incident_history.unsent
        self._last_silent_facts = facts
        job.incident_history.unsent = False
        return has_changed

    def next_state(self) -> pb.ControllerState:
        job = self._job
        self._serial += 1
        counters = pb.Counters(faults=job.periodic_checks.save_schedule.faults, committed_steps=job.committed_steps)
        job.budget.write(counters)
        job.goodput.write(counters, job.now)
        end = job.pending_end or job.requested_stop
        return pb.ControllerState(
            serial=self._serial,
            job=job.spec,
            restarts=job.restarts,
            trained=job.trained,
            incident=job.incident,
            saved_state_chosen=self._source.saved_state_chosen,
            own_state_is_bad=self._source.own_state_is_bad,
            formed=self._source.formed,
            released=job.was_released,
            pause_wanted=self._queue.pause_wanted,
            counters=counters,
            device_faults=job.hosts.device_faults,
            incident_history=job.incident_history.shifted_by(-job.now),
            inexact=job.exactness.as_message(),
            infos_shown=sorted(job.infos_shown)[:MOST_REMEMBERED],
            ending=end.as_message() if end and end.exit_code else None,
        )

    def _silent_facts(self) -> tuple[bool, bool, list[str]]:
        job = self._job
        return job.training_began, job.budget.lacks_good_snapshot, job.exactness.always

    # From the last controller

    def take_over(self, dispatch: Callable[[pb.AgentMessage, str], None]) -> None:
        """Once the hosts have reconnected, or had their time. `dispatch` gets the messages that were held back."""
        job = self._job
        reconnects = job.reconnects
        job.reconnects = Reconnects(job.now)
        saved = reconnects.newest.controller_state
        job.configure(saved.job)
        missing = self._restore_hosts(reconnects)
        records = [host.hello.failover_record for host in job.hosts.attached.values()]
        job.outbox.generation = max(record.generation for record in (reconnects.newest, *records))
        self._restore_facts(saved, written_at=job.now - reconnects.newest.controller_state_age_seconds)
        self._restore_ranks(records)
        self._enter_state(saved, records)
        if saved.HasField("ending") and not saved.released:
            self._end_again(saved.ending)
        elif job.waits_for_ranks:
            self._start_missing_processes(records)
        job.outbox.announce(notices.controller_restarted(len(job.hosts.attached), len(job.hosts.slots)))

        if job.hosts.vacant_slots:
            # The saved step is old. Only the other hosts' health reports tell in which step these were lost.
            for sender, message in reconnects.take_health():
                dispatch(message, sender)
        for slot in job.hosts.vacant_slots:
            if slot not in missing:
                self._replacement.note_found_vacant(slot)
        for slot in missing:
            self._replacement.note_lost(slot, "did not come back to the new controller")
        for sender, message in reconnects.held_back:
            dispatch(message, sender)
        for hello in reconnects.hellos.values():
            self._membership.admit(hello)
        for slot in missing:
            self._membership.announce_lost_host(slot)

    def _restore_hosts(self, reconnects: Reconnects) -> list[Slot]:
        """Returns the slots whose hosts have not come back. The Hellos of hosts with no slot stay in `reconnects`."""
        job = self._job
        hosts = job.hosts
        generations = (hello.failover_record.generation for hello in reconnects.hellos.values())
        job.outbox.highest_generation_seen = max(generations, default=0)
        for _, known in sorted(reconnects.slots.items()):
            if not known.vacant and (hello := reconnects.hellos.pop(known.agent, None)):
                hosts.attach(hello, job.now)
        hosts.restore(reconnects.newest.membership, reconnects.slots, job.now)
        missing = [slot for slot in hosts.slots if not slot.vacant and slot.host.hello.agent not in hosts.attached]
        for slot in missing:
            slot.vacate(job.now)
        self._membership.publish()
        return missing

    def _restore_facts(self, saved: pb.ControllerState, written_at: float) -> None:
        job = self._job
        self._serial = saved.serial
        job.restarts = saved.restarts
        job.trained = saved.trained
        job.was_released = saved.released
        job.committed_steps = saved.counters.committed_steps
        job.periodic_checks.save_schedule.faults = saved.counters.faults
        job.budget.read(saved.counters)
        job.goodput.read(saved.counters, written_at)
        job.hosts.device_faults.update(dict(saved.device_faults))
        job.incident_history.inherit(saved.incident_history, written_at)
        job.exactness.inherit(saved.inexact)
        job.infos_shown.update(saved.infos_shown)
        if saved.HasField("incident"):
            job.incident = saved.incident
            job.incident_began = written_at
        self._source.saved_state_chosen = saved.saved_state_chosen
        self._source.own_state_is_bad = saved.own_state_is_bad
        self._source.formed = saved.formed if saved.HasField("formed") else None
        self._queue.pause_wanted = saved.pause_wanted

    def _restore_ranks(self, records: Sequence[pb.FailoverRecord]) -> None:
        job = self._job
        job.create_ranks()
        job.startup_wait = StartupWait(job.arrival_seconds, job.now)
        process_states = {number: state for record in records for number, state in record.ranks.items()}
        for slot in job.hosts.slots:
            for rank in job.ranks_on(slot):
                state = process_states.get(rank.number, pb.UNSTARTED)  # its host may not have heard of its slot
                rank.set_status(RankStatus.NO_HOST if slot.vacant else STATUS_OF[state], job.now)
        for record in records:
            if record.HasField("resumed"):
                self._source.note_resumed(record.resumed)

    def _enter_state(self, saved: pb.ControllerState, records: Sequence[pb.FailoverRecord]) -> None:
        """A job at work is left alone. A recovery starts over, since hosts may have had different orders of it."""
        job = self._job
        formed = {record.formed if record.HasField("formed") else None for record in records}
        if saved.released:
            job.fire(JobTrigger.FOUND_RELEASED)
            job.outbox.order(release=pb.Release())
        elif formed == {job.generation} and job.training_began and not job.incident:
            job.fire(JobTrigger.FOUND_TRAINING)
            job.round.close()
            self._queue.note_new_group(job.committed_steps)
        elif job.spec.uses_api and (formed != {None} or job.generation):
            self._processes.stop_all(JobTrigger.FOUND_RECOVERING)
            job.round.unhalted &= {number for record in records for number in record.ranks}
            job.round.root_cause.is_solved = job.incident is not None
            job.round.root_cause.stop_came_first = True
        else:
            job.fire(JobTrigger.FOUND_STARTING)
            job.set_uses_api(job.spec.uses_api)

    def _end_again(self, decision: pb.EndDecision) -> None:
        job = self._job
        for rank in job.ranks.values():
            if rank.status is RankStatus.NO_PROCESS:  # its agent reported for it to the last controller, and must again
                rank.set_status(RankStatus.EXITED, job.now)
        culprit = Symptom(job.ranks[decision.rank], decision.fault) if decision.HasField("fault") else None
        self._shutdown.save_and_end(PendingEnd(decision.exit_code, decision.reason, culprit))

    def _start_missing_processes(self, records: Sequence[pb.FailoverRecord]) -> None:
        job = self._job
        if not job.spec.uses_api:  # such a script starts on all hosts at once
            if job.hosts.vacant_slots:
                return
            if any(record.generation < job.generation for record in records):  # some have missed the last restart
                self._processes.start(job.ranks.values())
                return
        unstarted = (RankStatus.NO_PROCESS, RankStatus.EXITED) if job.incident else (RankStatus.NO_PROCESS,)
        self._processes.start(rank for rank in job.ranks.values() if rank.status in unstarted)
