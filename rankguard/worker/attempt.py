"""One entry of the user's function: everything that a recovery throws away and builds again."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from inspect import isgenerator

from rankguard.errors import UsageError
from rankguard.state.format.local_state import LOADER
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.worker.callbacks import Hooks
from rankguard.worker.comm.exchange import Exchange, Share
from rankguard.worker.comm.object_collectives import ObjectCollectives
from rankguard.worker.frameworks.interface import Framework
from rankguard.worker.local_state.loader_position import ResumableLoader, make_resumable
from rankguard.worker.local_state.rng import RngSet, find_generators
from rankguard.worker.local_state.setup_replay import SetupReplay
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.repair import Repair, Source
from rankguard.worker.step.commit import Committer
from rankguard.worker.step.loops import Loops

_REMEMBERED_LOADERS = 3


@dataclass(frozen=True)
class Process:
    """What lasts as long as the worker's process."""

    framework: Framework
    monitor: Monitor
    hooks: Hooks
    generators: RngSet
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
        self._resumables: list[ResumableLoader] = []
        self._iterators: list[Iterator[object]] = []

    def resumable_for(self, loader: Iterable[object]) -> ResumableLoader:
        """A loader that an earlier loop used goes on from there: its generators and workers have moved."""
        resumable = next((resumable for resumable in self._resumables if resumable.loader is loader), None)
        others = [other for other in self._resumables if other is not resumable]
        kept = [other for other in others if other.carries_state][-_REMEMBERED_LOADERS:]
        for other in others:
            if other not in kept:
                other.close()
                self.committer.parts.remove(other)
        if resumable is None:
            resumable = self._new_resumable(loader)
            self.committer.parts.append(resumable)
        resumable.end_epoch()
        self._resumables = [*kept, resumable]
        return resumable

    def unhook(self) -> None:
        """The function has returned: its objects are the script's again."""
        self.objects.unhook()

    def close(self) -> None:
        self.loops.close()
        for resumable in self._resumables:
            resumable.close()
        self.objects.close()
        self.process.spent.update(self._iterators)
        self.process.setup_replay.leave()

    def _new_resumable(self, loader: Iterable[object]) -> ResumableLoader:
        if isgenerator(loader):
            if loader in self.process.spent:
                raise UsageError(
                    "job.batches() got a generator that was used before the fault; make it inside the function"
                )
            self._iterators.append(loader)
        key = f"{LOADER}{self.loops.begun}"
        generators = RngSet(
            self.process.generators.members | find_generators(loader, key, self.process.framework.generator)
        )
        resumable = self.process.framework.resumable(loader, key, generators, self.protected.generator_objects())
        return resumable or make_resumable(loader, key, generators, self.objects)
