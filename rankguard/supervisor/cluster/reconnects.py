"""What a new controller collects from the agents of a running job, before it acts."""

from dataclasses import dataclass, field

from rankguard.proto import control_pb2 as pb

_RETRY_SECONDS = 2.0  # an agent calls again at least this often


@dataclass
class Reconnects:
    began: float
    hellos: dict[str, pb.Hello] = field(default_factory=dict)  # by agent
    held_back: list[tuple[str, pb.AgentMessage]] = field(default_factory=list)  # each with its sender
    newest: pb.FailoverRecord = field(default_factory=pb.FailoverRecord)

    def note(self, hello: pb.Hello) -> None:
        self.hellos[hello.agent] = hello
        record = hello.failover_record
        if record.controller_state.serial > self.newest.controller_state.serial:
            self.newest = record
        elif record.membership.slots and not self.newest.membership.slots:
            # It was cut off before its first controller state.
            state = pb.ControllerState(job=hello.job)
            self.newest = pb.FailoverRecord(membership=record.membership, controller_state=state)

    def hold_back(self, sender: str, message: pb.AgentMessage) -> None:
        """An agent that leaves again is forgotten, with all that it has said."""
        if message.HasField("left"):
            self.hellos.pop(sender, None)
            self.held_back = [(agent, held) for agent, held in self.held_back if agent != sender]
        else:
            self.held_back.append((sender, message))

    def take_health(self) -> list[tuple[str, pb.AgentMessage]]:
        batches = [(sender, message) for sender, message in self.held_back if message.HasField("health")]
        self.held_back = [(sender, message) for sender, message in self.held_back if not message.HasField("health")]
        return batches

    def is_over(self, now: float) -> bool:
        expected = (slot.agent for slot in self.newest.membership.slots if not slot.vacant)
        overdue = now - self.began > self.newest.controller_state.job.host_seconds + _RETRY_SECONDS
        return overdue or all(agent in self.hellos for agent in expected)
