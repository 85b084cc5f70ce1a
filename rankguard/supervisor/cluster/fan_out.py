"""Sends a large job's routine news to few hosts. If each heard of every other's start, the job would never begin."""

from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import MANY_HOSTS
from rankguard.proto.events import HostJoinedEvent, ProgressEvent, WaitingEvent, WorkerStartedEvent
from rankguard.supervisor.cluster.hosts import Hosts


def limit_recipients(order: pb.Order, hosts: Hosts, sender: str) -> bool:
    """Addresses such an order to the host that writes the logs and to the one it is about. Says whether it did."""
    if len(hosts.attached) <= MANY_HOSTS:
        return False
    if order.notice.event == ProgressEvent.NAME:
        order.agents.append(_oldest_agent(hosts) or sender)
        return True
    is_arrival = not hosts.slots and (order.HasField("membership") or order.notice.event == WaitingEvent.NAME)
    is_start = order.notice.event in (WorkerStartedEvent.NAME, HostJoinedEvent.NAME)
    if sender in hosts.attached and (is_arrival or is_start):
        order.agents.extend(dict.fromkeys([_oldest_agent(hosts) or sender, sender]))
        return True
    return False


def _oldest_agent(hosts: Hosts) -> str | None:
    """Of those that have ranks, once there are any."""
    return next((agent for agent in hosts.attached if not hosts.slots or hosts.slot_of(agent)), None)
