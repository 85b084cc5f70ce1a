"""The orders that one event gives rise to, each stamped with the generation."""

from typing import Any

from rankguard.proto import control_pb2 as pb


class Outbox:
    def __init__(self) -> None:
        self.generation = 0
        self.looking = False  # a Look has not been answered yet
        self._orders: list[pb.Order] = []

    def order(self, **fields: Any) -> None:
        self._orders.append(pb.Order(**{"generation": self.generation, **fields}))

    def announce(self, notice: pb.Notice) -> None:
        self.order(notice=notice)

    def look(self, all_stacks: bool) -> None:
        self.looking = True
        self.order(look=pb.Look(all_stacks=all_stacks))

    def take(self) -> list[pb.Order]:
        orders, self._orders = self._orders, []
        return orders
