"""This host's place among the job's hosts."""

import secrets
import time

from rankguard.proto import control_pb2 as pb


class Lineup:
    def __init__(self) -> None:
        self.agent = f"{time.strftime('%Y%m%dT%H%M%S')}_{secrets.token_hex(4)}"  # it may come to name a folder
        self.roster = pb.Roster()
        self.index: int | None = None  # None while this host has no seat

    def update(self, roster: pb.Roster) -> None:
        self.roster = roster
        ours = (index for index, seat in enumerate(roster.seats) if seat.agent == self.agent and not seat.vacant)
        self.index = next(ours, None)

    @property
    def several(self) -> bool:
        return len(self.roster.seats) > 1

    @property
    def is_senior(self) -> bool:
        return self.roster.senior == self.agent

    @property
    def seat(self) -> pb.Seat:
        return self._next_by(0)

    @property
    def buddy(self) -> pb.Seat | None:
        """The host that keeps copies for this one."""
        return seat if self.several and (seat := self._next_by(1)).agent and not seat.vacant else None

    @property
    def ward(self) -> pb.Seat:
        """The host that this one keeps copies for."""
        return self._next_by(-1) if self.several else pb.Seat()

    def seat_with(self, rank: int) -> pb.Seat:
        return next(seat for seat in self.roster.seats if rank in ranks_on(seat))

    def _next_by(self, steps: int) -> pb.Seat:
        return pb.Seat() if self.index is None else self.roster.seats[(self.index + steps) % len(self.roster.seats)]


def ranks_on(seat: pb.Seat) -> range:
    return range(seat.first_rank, seat.first_rank + seat.size)
