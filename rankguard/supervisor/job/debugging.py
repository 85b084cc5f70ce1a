"""Tells the console and the hosts that a rank is stopped in a debugger."""

import math
from collections.abc import Iterable

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import notices
from rankguard.supervisor.cluster.outbox import Outbox
from rankguard.supervisor.cluster.ranks import Rank

# The order runs out by itself, so that a new controller need not know of it.
_HOLD_SECONDS = 3.0
_RENEW_SECONDS = 1.0


class Debugging:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._held_at = -math.inf

    def note(self, ranks: Iterable[Rank], now: float) -> None:
        """`ranks` have just reported. Stops that follow each other closely, as in stepping, are announced once."""
        stopped = [rank.number for rank in ranks if rank.in_debugger]
        if not stopped or now - self._held_at < _RENEW_SECONDS:
            return
        if now - self._held_at > _HOLD_SECONDS:
            self._outbox.announce(notices.in_debugger(stopped))
        self._held_at = now
        self._outbox.order(hold_time_limits=pb.HoldTimeLimits(seconds=_HOLD_SECONDS))
