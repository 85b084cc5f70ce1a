"""The controller's core. Messages and the time go in, and orders come out: it has no I/O, clock or randomness.

It passes each message and deadline to the handler whose job it is. The handlers share one `JobContext`, and each calls
only those that are built before it. The job's states are in job/state_machine.py.
"""

from collections.abc import Iterable

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import MANY_HOSTS, health_seconds
from rankguard.supervisor.cluster.fan_out import FanOut
from rankguard.supervisor.cluster.host_orders import HostOrders
from rankguard.supervisor.cluster.hosts import Slot
from rankguard.supervisor.cluster.outbox import Delivery
from rankguard.supervisor.handlers.command_queue import CommandQueue
from rankguard.supervisor.handlers.commands import CommandHandler
from rankguard.supervisor.handlers.completion import CompletionHandler
from rankguard.supervisor.handlers.failover import FailoverHandler
from rankguard.supervisor.handlers.faults import FaultHandler
from rankguard.supervisor.handlers.host_replacement import HostReplacement
from rankguard.supervisor.handlers.membership import MembershipHandler
from rankguard.supervisor.handlers.processes import RankProcesses
from rankguard.supervisor.handlers.recovery import RecoveryHandler
from rankguard.supervisor.handlers.reports import ReportHandler
from rankguard.supervisor.handlers.shutdown import ShutdownHandler
from rankguard.supervisor.handlers.state_source import StateSource
from rankguard.supervisor.job.context import JobContext
from rankguard.supervisor.job.overview import describe
from rankguard.supervisor.job.saved_state_query import SavedStateQuery
from rankguard.supervisor.job.state_machine import JobState


class Core:
    def __init__(self) -> None:
        job = JobContext()
        saved_query = SavedStateQuery(job.hosts, job.outbox)
        queue = CommandQueue(job.outbox)
        source = StateSource(job.spec, saved_query, job.outbox)
        processes = RankProcesses(job, queue, source)
        shutdown = ShutdownHandler(job, processes, queue, source, saved_query)
        faults = FaultHandler(job, processes, shutdown, source)
        self.job = job
        self._saved_query = saved_query
        self._queue = queue
        self._processes = processes
        self._shutdown = shutdown
        self._faults = faults
        self._reports = ReportHandler(job, processes, shutdown, faults, queue, source)
        self._commands = CommandHandler(job, shutdown, queue)
        self._recovery = RecoveryHandler(job, processes, shutdown, faults, queue, source)
        self._completion = CompletionHandler(job, shutdown, faults)
        self._replacement = HostReplacement(job, processes, shutdown, faults, source)
        self._membership = MembershipHandler(job, processes, shutdown, self._replacement)
        self._failover = FailoverHandler(job, processes, shutdown, self._replacement, self._membership, queue, source)
        self._fan_out = FanOut(job.hosts)
        self._host_orders = HostOrders(job.hosts, job.ranks)
        self._watched_at = 0.0

    def handle(self, message: pb.AgentMessage, now: float, sender: str = "") -> list[pb.Order]:
        """`sender` is the agent whose stream it came on. When that closes, the server says Left for it."""
        self.job.now = now
        self._dispatch(message, sender)
        self._advance()
        return self._take_orders(sender)

    def tick(self, now: float) -> list[pb.Order]:
        """Acts on deadlines. Call it a few times a second."""
        self.job.now = now
        if self.job.state not in (JobState.TAKING_OVER, JobState.ENDED):
            self._membership.check_deadlines()
            self._check_deadlines()
        self._advance()
        return self._take_orders()

    def deliveries(self, order: pb.Order) -> Iterable[Delivery]:
        """What each host gets of an order. Call it once for each, in their order, before the next message or tick."""
        return self._host_orders.deliveries(order)

    def describe(self, epoch: float, most_ranks: int = 0) -> pb.Overview:
        """`epoch` turns the core's time into Unix time."""
        return describe(self.job, epoch, most_ranks, self._queue.is_paused)

    def _dispatch(self, message: pb.AgentMessage, sender: str) -> None:
        job = self.job
        body = message.WhichOneof("body")
        if body == "hello":
            self._membership.admit(message.hello)
        elif job.state is JobState.TAKING_OVER:
            job.reconnects.hold_back(sender, message)
        elif body == "command":
            self._commands.note_command(message.command)
        elif (host := job.hosts.attached.get(sender)) and job.state is not JobState.ENDED:  # any other is fenced
            host.heard_at = job.now
            host.store_port = message.health.store_port or message.reports.health.store_port or host.store_port
            if body == "left":
                self._membership.remove({host: message.left.reason})
            elif body == "signalled" and self._membership.concerns_only(host, message.signalled):
                self._membership.dismiss(host, message.signalled)
            elif body == "signalled":
                self._commands.note_signal(message.signalled)
            elif body == "cannot_start":
                self._membership.note_cannot_start(host, message.cannot_start.reason)
            elif body == "notice":
                job.outbox.announce(message.notice)
            elif slot := job.hosts.slot_of(sender):
                self._dispatch_about_ranks(message, sender, slot)

    def _dispatch_about_ranks(self, message: pb.AgentMessage, sender: str, slot: Slot) -> None:
        def is_own(about: pb.Health | pb.ProbeResult | pb.Report) -> bool:
            """An agent may speak only of its own ranks."""
            return about.rank in slot.ranks or self.job.hosts.agent_for(about.rank) == sender

        match message.WhichOneof("body"):
            case "health":
                self._reports.note_health(filter(is_own, message.health.ranks))
            case "report" if is_own(message.report):
                self._reports.note_report(message.report)
            case "reports":
                self._reports.note_health(filter(is_own, message.reports.health.ranks))
                for report in filter(is_own, message.reports.reports):
                    if self.job.state is not JobState.ENDED:
                        self._reports.note_report(report)
            case "probe_results":
                self._reports.note_probe_results(filter(is_own, message.probe_results.ranks), sender)
            case "save_result":
                self._reports.note_save_result(message.save_result, sender)
            case "save_backlog":
                self.job.periodic_checks.save_schedule.note_backlog(message.save_backlog, self.job.now)
            case "save_estimate":
                self.job.periodic_checks.grace_check.note_estimate(slot.index, message.save_estimate)
            case "saved_list":
                self._saved_query.note(sender, message.saved_list)
            case "persisted":
                self._shutdown.note_persisted(sender, message.persisted)

    def _check_deadlines(self) -> None:
        job = self.job
        if not job.has_group or job.step_stats.is_due(job.now):
            job.step_stats.announce(job.now)
        self._shutdown.check_deadline()
        if job.has_group:
            self._watch()
        elif job.state is JobState.RELEASED:
            self._completion.check_deadline()
        elif job.waits_for_ranks and self._faults.is_searching:
            self._faults.continue_search()
        elif job.waits_for_ranks:
            self._processes.replace_unresponsive()
            self._faults.check_startup()
            self._commands.stop_if_host_is_missing()
            self._replacement.check_deadline()

    def _watch(self) -> None:
        """It reads every rank, so in a large job it waits until all have had time to report anew."""
        job = self.job
        hosts = len(job.hosts.slots)
        if hosts > MANY_HOSTS and job.now - self._watched_at < health_seconds(hosts, job.spec.host_seconds):
            return
        self._watched_at = job.now
        training = job.training_began and job.incident_began is None and not self._queue.is_paused
        if symptom := job.periodic_checks.tick(job.ranks.values(), job.now, training, job.step_stats.step_seconds):
            self._faults.note_symptom(symptom)

    def _advance(self) -> None:
        """Takes every step that was waiting for the last message or deadline."""
        job = self.job
        if job.state is JobState.TAKING_OVER and job.reconnects.is_over(job.now):
            self._failover.take_over(self._dispatch)
        self._membership.retire_faulty_hosts()
        self._recovery.advance()
        self._commands.advance()
        self._completion.advance()
        self._shutdown.advance()

    def _take_orders(self, sender: str = "") -> list[pb.Order]:
        job = self.job
        orders = job.outbox.take()
        has_changed = self._failover.take_silent_changes()
        for order in orders:
            job.incident_history.note_order(order, job.now)
            self._fan_out.limit_notice(order, sender, job.now)
        decisions = list(filter(self._fan_out.is_decision, orders))
        if (has_changed or decisions) and job.hosts.slots:
            # It goes before the orders, so that no agent has acted on a decision that it cannot hand back.
            position = 1 if orders and orders[0].HasField("membership") else 0
            agents = [] if has_changed else self._fan_out.witnesses(decisions)
            state = self._failover.next_state()
            orders.insert(position, pb.Order(generation=job.generation, agents=agents, controller_state=state))
        return orders
