"""What a new controller gathers from the agents of a running job, before it acts."""

from dataclasses import dataclass, field

from rankguard.proto import control_pb2 as pb

_RETRY_SECONDS = 2.0  # an agent calls again at least this often


@dataclass
class Takeover:
    began: float
    hellos: dict[str, pb.Hello] = field(default_factory=dict)
    held_back: list[tuple[str, pb.AgentMessage]] = field(default_factory=list)
    newest: pb.Recollection = field(default_factory=pb.Recollection)

    def note(self, hello: pb.Hello) -> None:
        self.hellos[hello.agent] = hello
        if hello.recollection.memo.serial > self.newest.memo.serial:
            self.newest = hello.recollection
        elif hello.recollection.roster.seats and not self.newest.roster.seats:  # cut off before its first memo
            self.newest = pb.Recollection(roster=hello.recollection.roster, memo=pb.Memo(job=hello.job))

    def forget(self, agent: str) -> None:
        self.hellos.pop(agent, None)
        self.held_back = [(sender, message) for sender, message in self.held_back if sender != agent]

    def take_health(self) -> list[tuple[str, pb.AgentMessage]]:
        batches = [(sender, message) for sender, message in self.held_back if message.HasField("health")]
        self.held_back = [(sender, message) for sender, message in self.held_back if not message.HasField("health")]
        return batches

    def is_over(self, now: float) -> bool:
        expected = (seat.agent for seat in self.newest.roster.seats if not seat.vacant)
        overdue = now - self.began > self.newest.memo.job.host_seconds + _RETRY_SECONDS
        return overdue or all(agent in self.hellos for agent in expected)
