"""One entry of the user's function: everything that a recovery throws away and builds again."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from inspect import isgenerator

from rankguard.errors import UsageError
from rankguard.state.format.local_state import LOADER
from rankguard.state.memory.local_buffers import Slots
from rankguard.worker.callbacks import Hooks
from rankguard.worker.comm.object_collectives import Share, Sharing
from rankguard.worker.frameworks.interface import Framework
from rankguard.worker.local_state.loader_position import Feed, plain_feed
from rankguard.worker.local_state.rng import Generators, find_generators
from rankguard.worker.local_state.setup_replay import Milestones
from rankguard.worker.monitor.base import Guard
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.repair import Repair, Source
from rankguard.worker.step.commit import Ledger
from rankguard.worker.step.loops import Loops
from rankguard.worker.step.vote import Exchange

_REMEMBERED_FEEDS = 3


@dataclass(frozen=True)
class Process:
    """What lasts as long as the worker's process."""

    framework: Framework
    guard: Guard
    hooks: Hooks
    generators: Generators
    milestones: Milestones
    slots: Slots | None  # None if nobody supervises
    spent: weakref.WeakSet[Iterator[object]] = field(default_factory=weakref.WeakSet)


class Entry:
    def __init__(
        self, process: Process, source: Source | None, exchange: Exchange, share: Share, release: Callable[[], None]
    ) -> None:
        """`release` is called when the source's copy is no longer needed."""
        self.process = process
        guard = process.guard
        self.objects = process.framework.enter()
        self.protected = Protected(self.objects, process.framework, guard.advise)
        self.ledger = Ledger(guard, process.framework.group, self.objects, self.protected, process.slots, exchange)
        self.ledger.parts.append(process.generators)
        self.repair = Repair(source, guard, process.hooks, self.objects, self.protected, self.ledger, release)
        self.loops = Loops(guard, self.ledger, self.objects, self.protected, self.repair, process.milestones)
        self.sharing = Sharing(guard, self.objects, share)
        self._feeds: list[Feed] = []
        self._iterators: list[Iterator[object]] = []

    def feed_for(self, loader: Iterable[object]) -> Feed:
        """A loader that an earlier loop used goes on from there: its generators and workers have moved."""
        feed = next((feed for feed in self._feeds if feed.loader is loader), None)
        others = [other for other in self._feeds if other is not feed]
        kept = [other for other in others if other.has_memory][-_REMEMBERED_FEEDS:]
        for other in others:
            if other not in kept:
                other.close()
                self.ledger.parts.remove(other)
        if feed is None:
            feed = self._new_feed(loader)
            self.ledger.parts.append(feed)
        feed.end_epoch()
        self._feeds = [*kept, feed]
        return feed

    def unhook(self) -> None:
        """The function has returned: its objects are the script's again."""
        self.objects.unhook()

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()
        self.objects.close()
        self.process.spent.update(self._iterators)
        self.process.milestones.leave()

    def _new_feed(self, loader: Iterable[object]) -> Feed:
        if isgenerator(loader):
            if loader in self.process.spent:
                raise UsageError(
                    "job.batches() got a generator that was used before the fault; make it inside the function"
                )
            self._iterators.append(loader)
        key = f"{LOADER}{self.loops.begun}"
        generators = Generators(
            self.process.generators.members | find_generators(loader, key, self.process.framework.generator)
        )
        feed = self.process.framework.feed(loader, key, generators, self.protected.generator_objects())
        return feed or plain_feed(loader, key, generators, self.objects)
