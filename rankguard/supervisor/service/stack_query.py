"""Collects all ranks' stacks for an operator. It bypasses the core, so that asking never changes a decision."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.outbox import Poll

_TIMEOUT_SECONDS = 20.0
_MOST_STACKS = 100  # further groups keep only their place, so that the answer fits one message


class StackQuery:
    def __init__(self, send: Callable[[pb.Order], None]) -> None:
        self._send = send
        self._serial = 0
        self._poll: Poll[pb.Stacks] = Poll(())
        self._complete = asyncio.Event()
        self._running: asyncio.Task[list[pb.StackGroup]] | None = None

    async def collect(self, agents: Collection[str]) -> list[pb.StackGroup]:
        """The smallest group first. Callers that come meanwhile share the answer."""
        if not self._running or self._running.done():
            self._running = asyncio.create_task(self._ask(list(agents)))
        return await asyncio.shield(self._running)

    def note(self, agent: str, stacks: pb.Stacks) -> None:
        if stacks.stack_query == self._serial:
            self._poll.note(agent, stacks)
            if self._poll.complete:
                self._complete.set()

    async def _ask(self, agents: list[str]) -> list[pb.StackGroup]:
        if not agents:
            return []
        self._serial += 1
        self._poll = Poll(agents)
        self._complete = asyncio.Event()
        self._send(pb.Order(probe=pb.Probe(all_stacks=True, stack_query=self._serial)))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._complete.wait(), _TIMEOUT_SECONDS)
        ranks_at: dict[tuple[str, str], list[int]] = defaultdict(list)
        for stacks in self._poll.answers.values():
            for group in stacks.groups:
                ranks_at[group.place, group.stack] += group.ranks
        self._poll.answers.clear()
        groups = [
            pb.StackGroup(place=place, stack=stack, ranks=sorted(ranks)) for (place, stack), ranks in ranks_at.items()
        ]
        groups.sort(key=lambda group: (len(group.ranks), group.ranks[:1]))
        for group in groups[_MOST_STACKS:-1]:
            group.stack = ""
        return groups
