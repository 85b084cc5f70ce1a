"""What each host is told of the membership.

The oldest host, spares and hosts that take a lost one's ranks get all slots. Any other gets its own, its two
neighbours, the oldest host's, and each that has ever lost a host. After that, all get only what has changed.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.hosts import Host, Hosts
from rankguard.supervisor.cluster.outbox import Delivery


class _Role(NamedTuple):
    """A host gets a new view when this changes."""

    launch: str
    slot: int | None
    sees_all: bool
    writes_logs: bool


class HostViews:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._last = pb.Membership()
        self._told: dict[Host, _Role] = {}  # an agent that calls again is a new Host

    def deliveries(self, order: pb.Order) -> Iterator[Delivery]:
        membership = order.membership
        slots = list(membership.slots)
        taken = {slot.agent: slot for slot in slots if not slot.vacant}
        oldest = taken.get(membership.oldest_agent)
        for_all = {slot.index for slot in slots if slot.has_lost_host or slot is oldest}
        log_writers = set(membership.log_writers)
        told = self._told
        self._told = {}
        in_same_role = []
        for agent, host in self._hosts.attached.items():
            slot = taken.get(agent)
            sees_all = not slot or slot.index in for_all
            role = _Role(membership.job, slot.index if slot else None, sees_all, agent in log_writers)
            self._told[host] = role
            if told.get(host) == role:
                in_same_role.append(agent)
            else:
                view = _view(membership, agent, role, for_all)
                yield Delivery([agent], pb.Order(generation=order.generation, membership=view))
        if in_same_role and (change := self._change_to(membership)):
            yield Delivery(in_same_role, pb.Order(generation=order.generation, membership_change=change))
        self._last = membership

    def introduce(self, slots: Iterable[pb.HostSlot]) -> pb.Membership:
        """A change that tells a host of further slots."""
        return _change(self._last, slots)

    def _change_to(self, membership: pb.Membership) -> pb.Membership | None:
        last = self._last
        new_oldest = membership.oldest_agent if membership.oldest_agent != last.oldest_agent else None
        slots = [
            slot
            for slot, before in zip(membership.slots, last.slots, strict=True)
            if slot != before or slot.agent == new_oldest
        ]
        return _change(membership, slots) if slots else None


def _change(membership: pb.Membership, slots: Iterable[pb.HostSlot]) -> pb.Membership:
    return pb.Membership(slots=slots, oldest_agent=membership.oldest_agent, one_log_folder=membership.one_log_folder)


def _view(membership: pb.Membership, agent: str, role: _Role, for_all: set[int]) -> pb.Membership:
    slots: Iterable[pb.HostSlot] = membership.slots
    if role.slot is not None and not role.sees_all:
        near = {(role.slot + step) % membership.slot_count for step in (-1, 0, 1)}
        slots = [membership.slots[index] for index in sorted(near | for_all)]
    return pb.Membership(
        job=membership.job,
        slots=slots,
        slot_count=membership.slot_count,
        sizes=membership.sizes,
        oldest_agent=membership.oldest_agent,
        log_writers=[agent] if role.writes_logs else [],
        one_log_folder=membership.one_log_folder,
        fresh=membership.fresh,
    )
