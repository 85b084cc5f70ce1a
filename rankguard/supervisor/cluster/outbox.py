"""The orders that one message or tick leads to, each stamped with the generation."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from rankguard.proto import control_pb2 as pb

T = TypeVar("T")


class Delivery(NamedTuple):
    """An order as it goes over the wire."""

    agents: Sequence[str]  # empty means all that were admitted
    order: pb.Order


class Outbox:
    def __init__(self) -> None:
        self.generation = 0
        self.highest_generation_seen = 0  # by any agent, perhaps from an earlier controller
        self.assigned: set[str] = set()  # the agents that have ranks
        self.probing: set[str] = set()  # those that have yet to answer a probe
        self._orders: list[pb.Order] = []

    def order(self, **fields: Any) -> None:
        self._orders.append(pb.Order(**{"generation": self.generation, **fields}))

    def announce(self, notice: pb.Notice) -> None:
        self.order(notice=notice)

    def probe(self, all_stacks: bool, answer_after: float = 0.0) -> None:
        self.probing = set(self.assigned)
        self.order(probe=pb.Probe(all_stacks=all_stacks, answer_after=answer_after))

    def take(self) -> list[pb.Order]:
        orders = self._orders
        self._orders = []
        return orders


class Poll(Generic[T]):
    """A question that every agent with ranks must answer."""

    def __init__(self, agents: Iterable[str]) -> None:
        self.answers: dict[str, T] = {}
        self._waiting = set(agents)

    def note(self, agent: str, answer: T) -> None:
        if agent in self._waiting:
            self._waiting.remove(agent)
            self.answers[agent] = answer

    @property
    def complete(self) -> bool:
        return not self._waiting
