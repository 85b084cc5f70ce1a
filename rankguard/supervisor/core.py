"""The controller's decisions. Messages and the time go in, orders come out: no I/O, clock or randomness.

This is the part about hosts: admitting them, seating them, losing them, and learning a running job from them.
Where the job stands is in `JobState`. What becomes of the ranks is decided by the parts that `Dispatcher` puts together.
"""

from rankguard.faults.classify import signal_name
from rankguard.faults.phrases import rank_list
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import MANY_HOSTS, RESUMABLE, SIGNALLED
from rankguard.proto.events import HostJoinedEvent, ProgressEvent, WaitingEvent, WorkerStartedEvent
from rankguard.supervisor import events
from rankguard.supervisor.cluster.hosts import Host, Hosts, Slot, incompatibility
from rankguard.supervisor.cluster.outbox import Outbox
from rankguard.supervisor.cluster.reconnects import Reconnects
from rankguard.supervisor.handlers.dispatch import Dispatcher
from rankguard.supervisor.job.overview import describe
from rankguard.supervisor.job.state import JobState, State

_CALL_AGAIN, _WRONG_USAGE = 0, 2
_DEVICE_FAULTS_OF_A_BAD_HOST = 3
_CHANGE_NOTHING = ("probe", "actions", "answer", "refusal")


def _changes_something(order: pb.Order) -> bool:
    return order.WhichOneof("body") not in _CHANGE_NOTHING and order.notice.event != ProgressEvent.NAME


class Core:
    def __init__(self) -> None:
        self._job = pb.JobSpec()
        self._out = Outbox()
        self._hosts = Hosts(self._job)
        self.run = JobState(self._job, self._hosts, self._out)
        self._dispatcher = Dispatcher(self.run)
        self._reconnects: Reconnects | None = None
        self._first_arrival = 0.0
        self._keeps_a_launcher = False  # which waits for it even after it has left the job
        self._controller_state_serial = 0
        self._unordered = self._unordered_facts()  # as the last controller state has them

    def handle(self, message: pb.AgentMessage, now: float, sender: str = "") -> list[pb.Order]:
        """`sender` is the agent whose stream it came on. When that closes, the server says Left for it."""
        self.run.now = now
        self._dispatch(message, sender)
        return self._orders(sender)

    def tick(self, now: float) -> list[pb.Order]:
        """Acts on deadlines. Call it a few times a second."""
        self.run.now = now
        if not self._reconnects and self.run.state is not State.ENDED:
            for host in self._hosts.silent(now):
                self._refuse(host.hello, "it was silent for too long", _CALL_AGAIN)
                self._part_with(host, f"has not been heard from for {now - host.heard:.1f} s")
            waited, limit = now - self._first_arrival, self.run.arrival_seconds
            awaited = self._hosts.attached or self._keeps_a_launcher
            if self.run.state is State.JOINING and awaited and 0 <= limit < waited:
                self._dispatcher.shutdown.end(1, events.never_whole(limit, self._hosts.roll()))
            self._dispatcher.tick()
        return self._orders()

    def describe(self, epoch: float, most_ranks: int = 0) -> pb.Overview:
        """`epoch` turns the core's time into Unix time."""
        return describe(self.run, epoch, most_ranks, self._dispatcher.is_paused, self._reconnects is not None)

    def _dispatch(self, message: pb.AgentMessage, sender: str) -> None:
        body, host = message.WhichOneof("body"), self._hosts.attached.get(sender)
        if body == "hello":
            self._admit(message.hello)
        elif self._reconnects and body == "left":
            self._reconnects.forget(sender)
        elif self._reconnects:
            self._reconnects.held_back.append((sender, message))
        elif body == "command":
            self._dispatcher.commands.obey(message.command)
        elif host and self.run.state is not State.ENDED:  # any other is fenced
            host.heard, host.store_port = self.run.now, message.health.store_port or host.store_port
            if body == "left":
                self._part_with(host, message.left.reason)
            elif body == "signalled" and self._concerns_one_host(host, message.signalled):
                self._let_go(host, message.signalled)
            elif body == "cannot_start" and self._hosts.slot_of(sender) and not self.run.begun:
                self._dispatcher.shutdown.end(_WRONG_USAGE, f"host {host} cannot start: {message.cannot_start.reason}")
            elif body == "notice":
                self._out.announce(message.notice)
            elif self._hosts.slot_of(sender) or body == "signalled":
                self._dispatcher.handle(message, sender)

    def _orders(self, sender: str = "") -> list[pb.Order]:
        if self._reconnects and self._reconnects.is_over(self.run.now):
            self._take_over(self._reconnects)
        self._swap_bad_hosts()
        self._dispatcher.progress.advance()
        orders = self._out.take()
        before, self._unordered = self._unordered, self._unordered_facts()
        has_changed = self._unordered != before
        if not (orders or has_changed or self.run.incident_history.unsent):
            return orders
        for order in orders:
            self.run.incident_history.note_order(order, self.run.now)
        has_news, self.run.incident_history.unsent = has_changed or self.run.incident_history.unsent, False
        decisions = [order for order in orders if not self._narrow(order, sender)]
        if self._hosts.slots and (has_news or any(map(_changes_something, decisions))):
            # It goes before the orders, so that no agent has acted on a decision that it cannot hand back.
            self._controller_state_serial += 1
            controller_state = pb.Order(
                generation=self._out.generation,
                controller_state=self._dispatcher.failover.controller_state(self._controller_state_serial),
            )
            orders.insert(sum(order.HasField("membership") for order in orders[:1]), controller_state)
        return orders

    def _unordered_facts(self) -> tuple[bool, bool]:
        """The next controller needs these, and they change with no order that would bring a controller state."""
        return self.run.begun, self.run.budget.lacks_good_snapshot

    def _narrow(self, order: pb.Order, sender: str) -> bool:
        """If every host heard of every other's start, a large job would never begin."""
        hosts = self._hosts
        if len(hosts.attached) <= MANY_HOSTS:
            return False
        if order.notice.event == ProgressEvent.NAME:
            order.agents.append(next(filter(hosts.slot_of, hosts.attached), sender))
        if sender not in hosts.attached:
            return False
        is_arrival = not hosts.slots and (order.HasField("membership") or order.notice.event == WaitingEvent.NAME)
        if narrowed := is_arrival or order.notice.event in (WorkerStartedEvent.NAME, HostJoinedEvent.NAME):
            first = next(filter(hosts.slot_of, hosts.attached) if hosts.slots else iter(hosts.attached), sender)
            order.agents.extend(dict.fromkeys([first, sender]))
        return narrowed

    # Arrivals

    def _admit(self, hello: pb.Hello) -> None:
        hosts, known = self._hosts, hello.failover_record.membership.job
        if self.run.state is State.ENDED:
            return self._refuse(hello, "the job has ended", RESUMABLE if known else _CALL_AGAIN)
        if problem := incompatibility(hello):
            return self._turn_away(hello, problem)
        if known and not hosts.slots and not self._reconnects:
            self._reconnects = Reconnects(self.run.now)
            for agent in list(hosts.attached):
                self._reconnects.note(hosts.attached.pop(agent).hello)
        if self._reconnects:
            return self._reconnects.note(hello)
        if problem := hosts.contradiction(hello):  # after that, since a running job outranks a newcomer's flags
            return self._turn_away(hello, problem)
        if known and known != hosts.launch:
            return self._refuse(hello, "the controller now serves another launch", RESUMABLE)
        if hello.failover_record.ranks and not any(slot.host.hello.agent == hello.agent for slot in hosts.vacant_slots):
            return self._refuse(hello, "it was cut off, and another host has taken its ranks", RESUMABLE)
        if not (hosts.attached or hosts.slots):
            self.run.configure(hello.job)
            self._first_arrival = self.run.now
        self._keeps_a_launcher |= hello.runs_controller
        if problem := hosts.lack_of_room(hello):
            return self._turn_away(hello, problem)
        self._out.highest_heard = max(self._out.highest_heard, hello.failover_record.generation)
        if self.run.state is not State.WORKING:  # a group at work keeps its number, or its reports would be dropped
            self._out.generation = max(self._out.generation, self._out.highest_heard)
        return self._place(hosts.attach(hello, self.run.now))

    def _place(self, host: Host) -> None:
        hosts = self._hosts
        if hosts.slots:
            self._fill_vacancies()
            if not hosts.slot_of(host.hello.agent):
                self._out.announce(events.spare_waits(host))
        elif hosts.assign_slots():
            self._publish_membership(fresh=True)
            for slot in hosts.slots if len(hosts.attached) > 1 else ():
                self._out.announce(events.host_joined(slot))
            for spare in hosts.waiting:
                self._out.announce(events.spare_waits(spare))
            self._dispatcher.begin()
        else:
            self._publish_membership()
            self._out.announce(events.hosts_awaited(hosts.roll()))

    def _fill_vacancies(self) -> None:
        filled = [] if self.run.is_ending else list(self._hosts.fill_vacancies())
        self._publish_membership()
        for slot in filled:
            self._out.announce(events.host_joined(slot))
            self._dispatcher.host_replacement.note_assigned(slot)

    def _take_over(self, reconnects: Reconnects) -> None:
        self._reconnects, hosts, newest = None, self._hosts, reconnects.newest
        self.run.configure(newest.controller_state.job)
        self._controller_state_serial = newest.controller_state.serial
        self._out.highest_heard = max(
            (hello.failover_record.generation for hello in reconnects.hellos.values()), default=0
        )
        for known in newest.membership.slots:
            if not known.vacant and (hello := reconnects.hellos.pop(known.agent, None)):
                hosts.attach(hello, self.run.now)
        hosts.restore(newest.membership, self.run.now)
        missing = [slot for slot in hosts.slots if not slot.vacant and slot.host.hello.agent not in hosts.attached]
        for slot in missing:
            slot.vacant_since = self.run.now
        self._publish_membership()
        self._dispatcher.failover.take_over(newest)
        self._out.announce(events.controller_restarted(len(hosts.attached), len(hosts.slots)))
        if (
            hosts.vacant_slots
        ):  # the controller state's step is old, and only the others' health tells in which one they were lost
            for sender, message in reconnects.take_health():
                self._dispatch(message, sender)
        for slot in hosts.vacant_slots:
            if slot not in missing:
                self._dispatcher.host_replacement.note_found_vacant(slot)
        for slot in missing:
            self._dispatcher.host_replacement.note_lost(slot, "did not come back to the new controller")
        for sender, message in reconnects.held_back:
            self._dispatch(message, sender)
        for hello in reconnects.hellos.values():
            self._admit(hello)
        for slot in missing:
            self._say_who_is_awaited(slot)

    # Departures

    def _concerns_one_host(self, host: Host, signalled: pb.Signalled) -> bool:
        """Only a job that trains is saved and stopped as a whole. Otherwise the launcher may be started again."""
        saves = signalled.HasField("save_seconds") and self.run.begun and self._hosts.slot_of(host.hello.agent)
        return not (saves or (len(self._hosts.slots) == 1 and not self._job.spares))

    def _let_go(self, host: Host, signalled: pb.Signalled) -> None:
        reason = f"the launcher got {signal_name(signalled.signal)}"
        code = RESUMABLE if signalled.HasField("save_seconds") and self._job.uses_api else SIGNALLED + signalled.signal
        self._out.order(agents=[host.hello.agent], refusal=pb.Refusal(reason=reason, exit_code=code))
        self._part_with(host, f"has left: {reason}")

    def _part_with(self, host: Host, why: str) -> None:
        slot = self._hosts.detach(host.hello.agent, self.run.now)
        self._publish_membership()
        if not slot:
            self._out.announce(events.warning(f"host {host}, which had no ranks, {why}"))
            return
        self._dispatcher.host_replacement.note_lost(slot, why)
        self._fill_vacancies()
        self._say_who_is_awaited(slot)

    def _say_who_is_awaited(self, slot: Slot) -> None:
        if slot.vacant and self.run.state is State.GATHERING and not self.run.is_ending:
            self._out.announce(events.host_awaited(slot, self.run.arrival_seconds))

    def _swap_bad_hosts(self) -> None:
        while self.run.device_faults:
            slot = self._hosts.slot_with(self.run.device_faults.pop())
            assert slot
            host = slot.host
            self._hosts.device_faults[host.hello.agent] += 1
            faults = self._hosts.device_faults[host.hello.agent]
            may_swap = "ARF" in self._job.modes and self.run.state is State.GATHERING and not self.run.is_ending
            worn = faults >= _DEVICE_FAULTS_OF_A_BAD_HOST and not (host.retiring or slot.vacant)
            if may_swap and worn and self._job.uses_api and self._hosts.has_spare_for(slot):
                host.retiring, reason = True, f"it has had {faults} device faults"
                self._out.announce(events.host_retired(slot, f"{reason}, so a spare takes {rank_list(slot.ranks)}"))
                self._out.order(agents=[host.hello.agent], retire=pb.Retire(reason=reason))
                self._dispatcher.host_replacement.note_absent(slot)

    def _turn_away(self, hello: pb.Hello, problem: str) -> None:
        self._refuse(hello, problem, _WRONG_USAGE)
        self._out.announce(events.warning(f"host {Host(hello, 0.0, 0)} was refused: {problem}"))

    def _refuse(self, hello: pb.Hello, why: str, code: int) -> None:
        reason = f"the controller refused this host: {why}"
        self._out.order(agents=[hello.agent], refusal=pb.Refusal(reason=reason, exit_code=code))

    def _publish_membership(self, fresh: bool = False) -> None:
        self._out.assigned = {agent for agent in self._hosts.attached if self._hosts.slot_of(agent)}
        self._out.looking &= self._out.assigned
        self._out.order(membership=self._hosts.membership(fresh))
