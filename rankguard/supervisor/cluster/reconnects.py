"""What a new controller collects from the agents of a running job, before it acts."""

from collections import ChainMap, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from rankguard.proto import control_pb2 as pb

_RETRY_SECONDS = 2.0  # an agent calls again at least this often


@dataclass
class Reconnects:
    began: float
    hellos: dict[str, pb.Hello] = field(default_factory=dict)  # by agent
    held_back: list[tuple[str, pb.AgentMessage]] = field(default_factory=list)  # each with its sender
    newest: pb.FailoverRecord = field(default_factory=pb.FailoverRecord)
    _newest_slots: dict[int, pb.HostSlot] = field(default_factory=dict)
    _other_slots: dict[str, dict[int, pb.HostSlot]] = field(default_factory=lambda: defaultdict(dict))  # by launch
    _accounted_for: int = 0  # the slots before this one are vacant, or their agents are back

    @property
    def slots(self) -> Mapping[int, pb.HostSlot]:
        """The newest record has every slot that has ever changed, so any record may tell of the others."""
        return ChainMap(self._newest_slots, self._other_slots[self.newest.membership.job])

    def note(self, hello: pb.Hello) -> None:
        self.hellos[hello.agent] = hello
        record = hello.failover_record
        unchanged = (slot for slot in record.membership.slots if not slot.has_lost_host)
        self._other_slots[record.membership.job].update((slot.index, slot) for slot in unchanged)
        if record.controller_state.serial > self.newest.controller_state.serial:
            self._take_as_newest(record)
        elif record.membership.slots and not self.newest.membership.slots:
            # It was cut off before its first controller state.
            state = pb.ControllerState(job=hello.job)
            self._take_as_newest(pb.FailoverRecord(membership=record.membership, controller_state=state))

    def hold_back(self, sender: str, message: pb.AgentMessage) -> None:
        """An agent that leaves again is forgotten, with all that it has said."""
        if message.HasField("left"):
            self.hellos.pop(sender, None)
            self._accounted_for = 0
            self.held_back = [(agent, held) for agent, held in self.held_back if agent != sender]
        else:
            self.held_back.append((sender, message))

    def take_health(self) -> list[tuple[str, pb.AgentMessage]]:
        batches = [(sender, message) for sender, message in self.held_back if message.HasField("health")]
        self.held_back = [(sender, message) for sender, message in self.held_back if not message.HasField("health")]
        return batches

    def is_over(self, now: float) -> bool:
        if now - self.began > self.newest.controller_state.job.host_seconds + _RETRY_SECONDS:
            return True
        slots = self.slots
        while (slot := slots.get(self._accounted_for)) and (slot.vacant or slot.agent in self.hellos):
            self._accounted_for += 1
        return self._accounted_for >= self.newest.membership.slot_count

    def _take_as_newest(self, record: pb.FailoverRecord) -> None:
        self.newest = record
        self._newest_slots = {slot.index: slot for slot in record.membership.slots}
        self._accounted_for = 0
