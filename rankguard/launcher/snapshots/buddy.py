"""This host's calls on others: above all, replicating snapshots and rank-local state to its buddy."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from rankguard.errors import PeerConnectionError
from rankguard.launcher.snapshots.context import SnapshotContext
from rankguard.launcher.snapshots.store import Snapshot
from rankguard.launcher.system.background import in_background
from rankguard.proto import control_pb2 as pb
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.state.memory.snapshot_client import LINEAGE_KEY, STALL_SECONDS, SnapshotClient, local_state_key

_REPLICATE_SECONDS = 0.05
_REPLICATE_SHARE = 0.05  # of the time, at most
_BACKOFF_SECONDS = 30.0  # after a failure, so that a buddy out of reach does not hold up every snapshot
_WARN_AFTER_SECONDS = 5.0  # for the controller to say that it is lost, which needs no warning of ours

T = TypeVar("T")


class BuddyClient:
    def __init__(self, context: SnapshotContext, secret: bytes) -> None:
        self._context = context
        self._secret = secret
        self._calls: dict[SnapshotClient, str] = {}  # under way, with the agents that they go to
        self._idle: list[SnapshotClient] = []  # to the buddy
        self._agent = ""  # the buddy's
        self._failed_at = -_BACKOFF_SECONDS
        self._replicated: dict[int, bytes] = {}  # fingerprints, by rank
        self._held: dict[int, bytes] = {}  # the checksums of the segments that the buddy has, by rank
        self._local_buffers: dict[int, LocalBuffers] = {}

    def note_membership(self) -> None:
        placement = self._context.placement
        present = {slot.agent for slot in placement.membership.slots if not slot.vacant}
        for client, agent in self._calls.items():
            if agent not in present:
                client.abort()
        buddy = placement.buddy.agent if placement.buddy else ""
        if buddy != self._agent:
            self._agent = buddy
            self._failed_at = -_BACKOFF_SECONDS
            self._replicated = {}
            self._held = {}
            while self._idle:
                self._idle.pop().close()

    def give_up(self) -> None:
        self._failed_at = math.inf
        for client in self._calls:
            client.abort()

    async def call(self, slot: pb.HostSlot, work: Callable[[SnapshotClient], T], timeout: float = STALL_SECONDS) -> T:
        """Raises PeerConnectionError, at once if that host is found to be lost."""
        reuse = self._idle and slot.agent == self._agent and timeout == STALL_SECONDS
        client = self._idle.pop() if reuse else SnapshotClient(slot.snapshot_server, self._secret, timeout)
        self._calls[client] = slot.agent
        try:
            result = await in_background(lambda: work(client))
        finally:
            del self._calls[client]
        if slot.agent == self._agent:
            self._idle.append(client)
        else:
            client.close()
        return result

    async def push(self, snapshot: Snapshot) -> None:
        keep = self._context.store.kept
        agent = self._agent

        def deliver(client: SnapshotClient) -> None:
            held = snapshot.held()
            held.sizes.clear()
            for rank_file, region in snapshot.regions.items():
                client.deliver(self._delivery(rank_file, held, keep), region.view().data)

        if await self._send_to_buddy(deliver):
            snapshot.replicated_to = agent

    async def keep_replicating(self) -> None:
        while True:
            began = time.monotonic()
            await self.replicate_local_state()
            pause = max(_REPLICATE_SECONDS, (time.monotonic() - began) / _REPLICATE_SHARE)
            await asyncio.sleep(min(pause, _BACKOFF_SECONDS))

    async def replicate_local_state(self) -> None:
        """With it, and a live replica of the rest, a rank of a lost host loses no step."""
        if not self._context.pool.supervised:
            return
        self._local_buffers = self._local_buffers or {
            number: LocalBuffers(rank.local_buffer_fds) for number, rank in self._context.pool.ranks.items()
        }
        replicated = self._replicated  # a change of buddy replaces these two, perhaps during the call
        held = self._held
        now = {number: local_buffers.fingerprint() for number, local_buffers in self._local_buffers.items()}
        changed = {number: fingerprint for number, fingerprint in now.items() if fingerprint != replicated.get(number)}

        def deliver(client: SnapshotClient) -> None:
            for number in changed:
                exported = self._local_buffers[number].export(held.pop(number, b""))
                held[number] = client.deliver(self._delivery(number), memoryview(exported))

        if changed and await self._send_to_buddy(deliver):
            replicated |= changed

    async def fetch_local_state(self) -> None:
        """For a host that takes a lost one's slot."""

        def fetch(client: SnapshotClient) -> None:
            for number, rank in self._context.pool.ranks.items():
                LocalBuffers(rank.local_buffer_fds).take_over(client.fetch(local_state_key(number)).tobytes())

        if buddy := self._context.placement.buddy:
            with contextlib.suppress(PeerConnectionError):  # then the job goes back to a snapshot
                await self.call(buddy, fetch)

    async def fetch_lineage(self) -> bytes:
        """For a host that joins a running job. Empty if neither the oldest host nor the buddy can tell."""
        placement = self._context.placement
        for slot in (placement.oldest, placement.buddy):
            if slot and slot.agent != placement.agent:
                with contextlib.suppress(PeerConnectionError):
                    lineage = await self.call(slot, partial(SnapshotClient.fetch, key=LINEAGE_KEY))
                    if lineage.size:
                        return lineage.tobytes()
        return b""

    async def _send_to_buddy(self, deliver: Callable[[SnapshotClient], None]) -> bool:
        if not (buddy := self._context.placement.buddy) or time.monotonic() - self._failed_at < _BACKOFF_SECONDS:
            return False
        try:
            await self.call(buddy, deliver)
        except PeerConnectionError as error:
            if buddy.agent == self._agent:
                self._failed_at = max(self._failed_at, time.monotonic())
                asyncio.get_running_loop().call_later(_WARN_AFTER_SECONDS, self._warn, buddy, str(error))
            return False
        return True

    def _warn(self, buddy: pb.HostSlot, problem: str) -> None:
        if buddy.agent == self._agent and self._failed_at > 0 and not self._context.controller_client.away_seconds:
            self._context.job_log.warn(
                f"the buddy {buddy.host} is out of reach or short of memory, so losing this host would cost "
                f"more steps: {problem}",
                once=True,
            )

    def _delivery(self, rank: int, snapshot: pb.HeldSnapshot | None = None, keep: int = 0) -> bytes:
        agent = self._context.placement.agent
        return pb.BuddyDelivery(agent=agent, rank=rank, snapshot=snapshot, keep=keep).SerializeToString()
