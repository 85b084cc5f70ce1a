"""This host's place among the job's hosts."""

import secrets
import time

from rankguard.proto import control_pb2 as pb


class HostPlacement:
    def __init__(self) -> None:
        self.agent = f"{time.strftime('%Y%m%dT%H%M%S')}_{secrets.token_hex(4)}"  # it may come to name a folder
        self.membership = pb.Membership()
        self.index: int | None = None  # None while this host has no slot
        self._slots: dict[int, pb.HostSlot] = {}  # by index, those that this host is told of

    def update(self, membership: pb.Membership) -> None:
        self.membership = membership
        self._slots = {slot.index: slot for slot in membership.slots}
        ours = (slot.index for slot in membership.slots if slot.agent == self.agent and not slot.vacant)
        self.index = next(ours, None)

    @property
    def several(self) -> bool:
        return self.membership.slot_count > 1

    @property
    def is_oldest(self) -> bool:
        return self.membership.oldest_agent == self.agent

    @property
    def oldest(self) -> pb.HostSlot | None:
        """The host that has had its slot for longest."""
        present = (slot for slot in self.membership.slots if not slot.vacant)
        return next((slot for slot in present if slot.agent == self.membership.oldest_agent), None)

    @property
    def slot(self) -> pb.HostSlot:
        return self._next_by(0)

    @property
    def buddy(self) -> pb.HostSlot | None:
        """The host that keeps copies for this one."""
        slot = self._next_by(1)
        return slot if self.several and slot.agent and not slot.vacant else None

    @property
    def replicated_host(self) -> pb.HostSlot:
        """The host that this one keeps copies for."""
        return self._next_by(-1) if self.several else pb.HostSlot()

    def slot_with(self, rank: int) -> pb.HostSlot:
        return next(slot for slot in self.membership.slots if rank in ranks_on(slot))

    def _next_by(self, steps: int) -> pb.HostSlot:
        if self.index is None:
            return pb.HostSlot()
        return self._slots[(self.index + steps) % self.membership.slot_count]


def ranks_on(slot: pb.HostSlot) -> range:
    return range(slot.first_rank, slot.first_rank + slot.size)
