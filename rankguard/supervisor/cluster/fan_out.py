"""Sends a large job's routine news to few hosts. If each heard of every other's start, the job would never begin."""

from collections import Counter

from rankguard.proto import control_pb2 as pb
from rankguard.proto import events
from rankguard.proto.constants import MANY_HOSTS
from rankguard.supervisor.cluster.hosts import Hosts

_ROUTINE = (events.ProgressEvent.NAME, events.WorkerStartedEvent.NAME)
# Every rank or host may give cause for one of these at the same moment.
_MAY_FLOOD = {
    event.NAME
    for event in (
        events.CheckpointFailedEvent,
        events.FaultEvent,
        events.HostJoinedEvent,
        events.InfoEvent,
        events.SpareJoinedEvent,
        events.StragglerEvent,
        events.WaitingEvent,
        events.WarningEvent,
    )
}
_MOST_FOR_ALL = 8  # of each such event, in a period
_PERIOD_SECONDS = 10.0
_CHANGE_NOTHING = ("probe", "actions", "answer", "refusal", "hold_time_limits")


class FanOut:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._counts: Counter[str] = Counter()  # by event
        self._counted_since = 0.0

    def limit_notice(self, order: pb.Order, sender: str, now: float) -> None:
        """May address it to the oldest host, which writes the logs, and to those that it is about."""
        hosts = self._hosts
        event = order.notice.event
        if hosts.are_many and (event in _ROUTINE or (event in _MAY_FLOOD and self._is_one_too_many(event, now))):
            about = [hosts.agent_for(rank) for rank in order.notice.for_rank_log]
            if event != events.ProgressEvent.NAME:
                about.append(sender)
            order.agents.extend(dict.fromkeys(filter(None, [hosts.oldest_agent, *about])))

    def is_decision(self, order: pb.Order) -> bool:
        """Whether a new controller would need to know what led to it."""
        if order.notice.event in _ROUTINE:
            return not (order.agents or order.notice.event == events.ProgressEvent.NAME)
        return order.WhichOneof("body") not in _CHANGE_NOTHING

    def witnesses(self, decisions: list[pb.Order]) -> list[str]:
        """The agents that must get the controller state that these come from. Empty means all."""
        hosts = self._hosts
        if not (hosts.are_many and all(order.agents or order.ranks for order in decisions)):
            return []
        agents = {hosts.oldest_agent}
        for order in decisions:
            agents.update(order.agents or filter(None, map(hosts.agent_for, order.ranks)))
        return sorted(agents) if len(agents) <= MANY_HOSTS else []

    def _is_one_too_many(self, event: str, now: float) -> bool:
        if now - self._counted_since > _PERIOD_SECONDS:
            self._counts.clear()
            self._counted_since = now
        self._counts[event] += 1
        return self._counts[event] > _MOST_FOR_ALL
