"""Admits hosts, gives them their ranks, and removes those that leave, fall silent or keep failing."""

from collections.abc import Mapping

from rankguard.faults.classify import signal_name
from rankguard.faults.phrases import rank_list
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import RESUMABLE, SIGNALLED
from rankguard.supervisor import notices
from rankguard.supervisor.cluster.hosts import Host, Slot, incompatibility
from rankguard.supervisor.cluster.reconnects import Reconnects
from rankguard.supervisor.handlers.host_replacement import HostReplacement
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.shutdown import ShutdownHandler
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.job.pending_end import WRONG_USAGE
from rankguard.supervisor.job.state_machine import BEFORE_GROUP, JobState, JobTrigger

_MAY_RECONNECT = 0  # as the exit code of a refusal
_DEVICE_FAULTS_OF_A_BAD_HOST = 3
_ARRIVALS_SECONDS = 5.0  # between two lists of who has come, when many have


class MembershipHandler:
    def __init__(
        self, job: JobContext, processes: RankProcesses, shutdown: ShutdownHandler, replacement: HostReplacement
    ) -> None:
        self._job = job
        self._hosts = job.hosts
        self._outbox = job.outbox
        self._processes = processes
        self._shutdown = shutdown
        self._replacement = replacement
        self._first_arrival = 0.0
        self._list_arrivals_at: float | None = None
        self._has_own_launcher = False  # which waits for this controller even after it has left the job

    def publish(self, fresh: bool = False) -> None:
        self._outbox.assigned = {agent for agent in self._hosts.attached if self._hosts.slot_of(agent)}
        self._outbox.probing &= self._outbox.assigned
        self._outbox.order(membership=self._hosts.membership(fresh))

    def check_deadlines(self) -> None:
        job = self._job
        if silent := self._hosts.silent(job.now):
            for host in silent:
                self._refuse(host.hello, "it was silent for too long", _MAY_RECONNECT)
            self.remove({host: f"has not been heard from for {job.now - host.heard_at:.1f} s" for host in silent})
        if job.state is JobState.JOINING and self._list_arrivals_at is not None and job.now > self._list_arrivals_at:
            self._list_arrivals()
        someone_waits = self._hosts.attached or self._has_own_launcher
        if job.state is JobState.JOINING and someone_waits and 0 <= job.arrival_seconds < job.now - self._first_arrival:
            reason = f"not all hosts arrived in {job.arrival_seconds:g} s (--cluster_time_out)"
            self._shutdown.end(1, f"{reason}; {self._hosts.arrivals()}")

    # Arrivals

    def admit(self, hello: pb.Hello) -> None:
        job = self._job
        record = hello.failover_record
        launch_id = record.membership.job  # empty if it has never been part of a running job
        if job.state is JobState.ENDED:
            self._refuse(hello, "the job has ended", RESUMABLE if launch_id else _MAY_RECONNECT)
        elif problem := incompatibility(hello):
            self._refuse_with_warning(hello, problem)
        elif job.state is JobState.TAKING_OVER:
            job.reconnects.note(hello)
        elif job.state is JobState.JOINING and launch_id:
            self._begin_failover(hello)
        elif problem := self._hosts.mismatch(hello):  # only now, since a running job outranks a newcomer's flags
            self._refuse_with_warning(hello, problem)
        elif launch_id and launch_id != self._hosts.launch_id:
            self._refuse(hello, "the controller now serves another launch", RESUMABLE)
        elif record.ranks and not self._hosts.reclaim_slot(hello):
            self._refuse(hello, "it was cut off, and another host has taken its ranks", RESUMABLE)
        else:
            self._attach(hello)

    def note_cannot_start(self, host: Host, reason: str) -> None:
        if self._hosts.slot_of(host.hello.agent) and not self._job.training_began:
            self._shutdown.end(WRONG_USAGE, f"host {host} cannot start: {reason}")

    def _begin_failover(self, hello: pb.Hello) -> None:
        job = self._job
        job.fire(JobTrigger.HOST_RECONNECTED)
        job.reconnects = Reconnects(job.now)
        for host in list(self._hosts.attached.values()):
            job.reconnects.note(host.hello)
            self._hosts.detach(host.agent, job.now)
        job.reconnects.note(hello)

    def _attach(self, hello: pb.Hello) -> None:
        job = self._job
        if not (self._hosts.attached or self._hosts.slots):
            job.configure(hello.job)
            self._first_arrival = job.now
        self._has_own_launcher |= hello.runs_controller
        if problem := self._hosts.lack_of_room(hello):
            # A scheduler may have given up on a host that still trains. Its successor must not count as a failure.
            is_early_successor = job.training_began and self._hosts.has_node_of(hello)
            self._refuse_with_warning(hello, problem, RESUMABLE if is_early_successor else WRONG_USAGE)
            return
        outbox = self._outbox
        outbox.highest_generation_seen = max(outbox.highest_generation_seen, hello.failover_record.generation)
        if not job.has_group:  # a group at work keeps its number, or its reports would be dropped
            outbox.generation = max(outbox.generation, outbox.highest_generation_seen)
        host = self._hosts.attach(hello, job.now)
        if self._hosts.slots:
            self._fill_vacant_slots()
            if not self._hosts.slot_of(hello.agent):
                self.publish()
                outbox.announce(notices.spare_joined(host))
        elif self._hosts.assign_slots():
            self._start_job()
        else:
            self._await_others(host)

    def _await_others(self, host: Host) -> None:
        """Nothing has changed for those that came before it."""
        log_writers = [] if self._hosts.shares_log_folder(host) else [host.agent]
        self._outbox.order(agents=[host.agent], membership=pb.Membership(log_writers=log_writers))
        if not self._hosts.are_many:
            self._list_arrivals()
        elif self._list_arrivals_at is None:
            self._list_arrivals_at = self._job.now + _ARRIVALS_SECONDS

    def _list_arrivals(self) -> None:
        self._list_arrivals_at = None
        self._outbox.announce(notices.hosts_awaited(self._hosts.arrivals()))

    def _start_job(self) -> None:
        job = self._job
        job.fire(JobTrigger.ALL_HOSTS_JOINED)
        job.set_uses_api(job.spec.uses_api)
        self.publish(fresh=True)
        if len(self._hosts.attached) > 1:
            for slot in self._hosts.slots:
                self._outbox.announce(notices.host_joined(slot))
        for spare in self._hosts.waiting:
            self._outbox.announce(notices.spare_joined(spare))
        job.create_ranks()
        self._processes.start(job.ranks.values())

    def _fill_vacant_slots(self) -> None:
        filled = [] if self._job.is_ending else self._hosts.fill_vacant_slots()
        if filled:
            self.publish()
        for slot in filled:
            self._outbox.announce(notices.host_joined(slot))
            self._replacement.note_assigned(slot)

    # Departures

    def concerns_only(self, host: Host, signalled: pb.Signalled) -> bool:
        """Only a job that trains is saved and stopped as a whole. Otherwise the launcher may be started again."""
        job = self._job
        saves = signalled.HasField("save_seconds") and job.training_began and self._hosts.slot_of(host.hello.agent)
        is_only_host = len(self._hosts.slots) == 1 and not job.spec.spares
        return not (saves or is_only_host)

    def dismiss(self, host: Host, signalled: pb.Signalled) -> None:
        reason = f"the launcher got {signal_name(signalled.signal)}"
        can_resume = signalled.HasField("save_seconds") and self._job.spec.uses_api
        exit_code = RESUMABLE if can_resume else SIGNALLED + signalled.signal
        self._outbox.order(agents=[host.hello.agent], refusal=pb.Refusal(reason=reason, exit_code=exit_code))
        self.remove({host: f"has left: {reason}"})

    def remove(self, reasons: Mapping[Host, str]) -> None:
        """All at once, since a switch that fails takes many hosts, and each new membership goes to all."""
        slots = {host: self._hosts.detach(host.agent, self._job.now) for host in reasons}
        self.publish()
        for host, slot in slots.items():
            if slot:
                self._replacement.note_lost(slot, reasons[host])
            else:
                self._outbox.announce(notices.warning(f"host {host}, which had no ranks, {reasons[host]}"))
        self._fill_vacant_slots()
        for slot in filter(None, slots.values()):
            self.announce_lost_host(slot)

    def announce_lost_host(self, slot: Slot) -> None:
        job = self._job
        if slot.vacant and job.waits_for_ranks and not job.is_ending:
            self._outbox.announce(notices.host_awaited(slot, job.arrival_seconds))

    def retire_faulty_hosts(self) -> None:
        """Counts device faults by host, and swaps a host that has had too many for a spare."""
        job = self._job
        while job.device_faults:
            slot = self._hosts.slot_with(job.device_faults.pop())
            assert slot
            agent = slot.host.hello.agent
            self._hosts.device_faults[agent] += 1
            faults = self._hosts.device_faults[agent]
            is_bad = faults >= _DEVICE_FAULTS_OF_A_BAD_HOST and not (slot.host.retiring or slot.vacant)
            may_swap = "ARF" in job.spec.modes and job.state in BEFORE_GROUP
            if is_bad and may_swap and self._hosts.has_spare_for(slot):
                self._retire(slot, f"it has had {faults} device faults")

    def _retire(self, slot: Slot, reason: str) -> None:
        slot.host.retiring = True
        self._outbox.announce(notices.host_retired(slot, f"{reason}, so a spare takes {rank_list(slot.ranks)}"))
        self._outbox.order(agents=[slot.host.hello.agent], retire=pb.Retire(reason=reason))
        self._replacement.write_off_ranks(slot)

    def _refuse_with_warning(self, hello: pb.Hello, problem: str, exit_code: int = WRONG_USAGE) -> None:
        self._refuse(hello, problem, exit_code)
        self._outbox.announce(notices.warning(f"host {Host(hello)} was refused: {problem}"))

    def _refuse(self, hello: pb.Hello, why: str, exit_code: int) -> None:
        reason = f"the controller refused this host: {why}"
        self._outbox.order(agents=[hello.agent], refusal=pb.Refusal(reason=reason, exit_code=exit_code))
