"""This host's calls on others: above all, keeping its buddy supplied with snapshots and rank-local state."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import TypeVar

from rankguard.errors import PeerError
from rankguard.launcher.snapshots.context import Site
from rankguard.launcher.snapshots.store import Snapshot
from rankguard.launcher.system.background import in_background
from rankguard.proto import control_pb2 as pb
from rankguard.state.memory.local_buffers import Slots
from rankguard.state.memory.snapshot_client import STALL_SECONDS, Courier, mirror_key

_MIRROR_SECONDS = 0.05
_MIRROR_SHARE = 0.05  # of the time, at most
_REST_SECONDS = 30.0  # after a failure, so that a buddy out of reach does not hold up every snapshot
_NEWS_SECONDS = 5.0  # for the controller to say that it is lost, which needs no warning of ours

T = TypeVar("T")


class Buddy:
    def __init__(self, site: Site, secret: bytes) -> None:
        self._site, self._secret = site, secret
        self._calls: dict[Courier, str] = {}  # under way, with the agents that they go to
        self._idle: list[Courier] = []  # to the buddy
        self._agent = ""
        self._failed_at = -_REST_SECONDS
        self._mirrored: dict[int, bytes] = {}  # fingerprints, by rank
        self._slots: dict[int, Slots] = {}

    def note_roster(self) -> None:
        lineup = self._site.lineup
        present = {seat.agent for seat in lineup.roster.seats if not seat.vacant}
        for courier in [courier for courier, agent in self._calls.items() if agent not in present]:
            courier.abort()
        if (agent := lineup.buddy.agent if lineup.buddy else "") != self._agent:
            self._agent, self._failed_at, self._mirrored = agent, -_REST_SECONDS, {}
            while self._idle:
                self._idle.pop().close()

    def give_up(self) -> None:
        self._failed_at = math.inf
        for courier in self._calls:
            courier.abort()

    async def call(self, seat: pb.Seat, work: Callable[[Courier], T], patience: float = STALL_SECONDS) -> T:
        """Raises PeerError, at once if that host is found to be lost."""
        reuse = self._idle and seat.agent == self._agent and patience == STALL_SECONDS
        courier = self._idle.pop() if reuse else Courier(seat.depot, self._secret, patience)
        self._calls[courier] = seat.agent
        try:
            result = await in_background(lambda: work(courier))
        finally:
            del self._calls[courier]
        self._idle.append(courier) if seat.agent == self._agent else courier.close()
        return result

    async def push(self, snapshot: Snapshot) -> bool:
        """Says whether the buddy has it."""

        def deliver(courier: Courier) -> None:
            held = snapshot.held()
            held.sizes.clear()
            for image, region in snapshot.regions.items():
                courier.deliver(self._parcel(image, held), region.view().data)

        return await self._supply(deliver)

    async def keep_mirroring(self) -> None:
        while True:
            began = time.monotonic()
            await self.mirror()
            await asyncio.sleep(min(max(_MIRROR_SECONDS, (time.monotonic() - began) / _MIRROR_SHARE), _REST_SECONDS))

    async def mirror(self) -> None:
        """With it, and a live replica of the rest, a rank of a lost host loses no step."""
        if not self._site.crew.supervised:
            return
        self._slots = self._slots or {number: Slots(rank.slot_fds) for number, rank in self._site.crew.ranks.items()}
        mirrored, now = self._mirrored, {number: slots.fingerprint() for number, slots in self._slots.items()}
        changed = {number: fingerprint for number, fingerprint in now.items() if fingerprint != mirrored.get(number)}

        def deliver(courier: Courier) -> None:
            for number in changed:
                courier.deliver(self._parcel(number), memoryview(self._slots[number].export()))

        if changed and await self._supply(deliver):
            mirrored |= changed

    async def fetch_mirrors(self) -> None:
        """For a host that takes a lost one's seat."""

        def fetch(courier: Courier) -> None:
            for number, rank in self._site.crew.ranks.items():
                Slots(rank.slot_fds).take_over(courier.fetch(mirror_key(number)).tobytes())

        if buddy := self._site.lineup.buddy:
            with contextlib.suppress(PeerError):  # then the job goes back to a snapshot
                await self.call(buddy, fetch)

    async def _supply(self, deliver: Callable[[Courier], None]) -> bool:
        if not (buddy := self._site.lineup.buddy) or time.monotonic() - self._failed_at < _REST_SECONDS:
            return False
        try:
            await self.call(buddy, deliver)
        except PeerError as error:
            if buddy.agent == self._agent:
                self._failed_at = max(self._failed_at, time.monotonic())
                asyncio.get_running_loop().call_later(_NEWS_SECONDS, self._warn, buddy, str(error))
            return False
        return True

    def _warn(self, buddy: pb.Seat, problem: str) -> None:
        if buddy.agent == self._agent and self._failed_at > 0 and not self._site.uplink.away_seconds:
            self._site.journal.warn(
                f"the buddy {buddy.host} is out of reach or short of memory, so losing this host would cost "
                f"more steps: {problem}",
                once=True,
            )

    def _parcel(self, rank: int, snapshot: pb.Held | None = None) -> bytes:
        return pb.Parcel(agent=self._site.lineup.agent, rank=rank, snapshot=snapshot).SerializeToString()
