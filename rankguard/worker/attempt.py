"""One entry of the user's function: everything that a recovery throws away and builds again."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from inspect import isgenerator

from rankguard.errors import UsageError
from rankguard.state.format.local_state import LOADER
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.worker.callbacks import Hooks
from rankguard.worker.comm.object_collectives import ObjectCollectives, Share
from rankguard.worker.frameworks.interface import Framework
from rankguard.worker.local_state.loader_position import Feed, plain_feed
from rankguard.worker.local_state.rng import Generators, find_generators
from rankguard.worker.local_state.setup_replay import SetupReplay
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.repair import Repair, Source
from rankguard.worker.step.commit import Committer
from rankguard.worker.step.loops import Loops
from rankguard.worker.step.vote import Exchange

_REMEMBERED_FEEDS = 3


@dataclass(frozen=True)
class Process:
    """What lasts as long as the worker's process."""

    framework: Framework
    monitor: Monitor
    hooks: Hooks
    generators: Generators
    setup_replay: SetupReplay
    local_buffers: LocalBuffers | None  # None if nobody supervises
    spent: weakref.WeakSet[Iterator[object]] = field(default_factory=weakref.WeakSet)


class Attempt:
    def __init__(
        self, process: Process, source: Source | None, exchange: Exchange, share: Share, release: Callable[[], None]
    ) -> None:
        """`release` is called when the source's copy is no longer needed."""
        self.process = process
        monitor = process.monitor
        self.objects = process.framework.enter()
        self.protected = Protected(self.objects, process.framework, monitor.advise)
        self.committer = Committer(
            monitor, process.framework.group, self.objects, self.protected, process.local_buffers, exchange
        )
        self.committer.parts.append(process.generators)
        self.repair = Repair(source, monitor, process.hooks, self.objects, self.protected, self.committer, release)
        self.loops = Loops(monitor, self.committer, self.objects, self.protected, self.repair, process.setup_replay)
        self.sharing = ObjectCollectives(monitor, self.objects, share)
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
                self.committer.parts.remove(other)
        if feed is None:
            feed = self._new_feed(loader)
            self.committer.parts.append(feed)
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
        self.process.setup_replay.leave()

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
