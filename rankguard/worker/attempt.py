"""One call of the user's function: everything that a recovery throws away and builds again."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from inspect import isgenerator

from rankguard.errors import UsageError
from rankguard.state.format.local_state import LOADER, LocalState
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.worker.callbacks import Callback, CallbackRunner
from rankguard.worker.comm.exchange import Exchange, Share
from rankguard.worker.comm.object_collectives import ObjectCollectives
from rankguard.worker.frameworks.interface import Framework
from rankguard.worker.local_state.loader_kinds import make_resumable
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.local_state.rng import RngSet, find_generators, global_generators
from rankguard.worker.local_state.setup_replay import SetupReplay
from rankguard.worker.loops.runner import LoopRunner
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.found_state import FoundState
from rankguard.worker.recovery.history import History
from rankguard.worker.recovery.repair import Repair
from rankguard.worker.recovery.state_transfer import ResumeState
from rankguard.worker.step.commit import Committer

_REMEMBERED_LOADERS = 3


class WorkerRuntime:
    """What lasts as long as the worker's process, through all attempts."""

    def __init__(
        self,
        framework: Framework,
        monitor: Monitor,
        callbacks: Sequence[Callback],
        local_buffers: LocalBuffers | None,
        function: Callable[..., object] | None = None,
    ) -> None:
        """`local_buffers` is None without `rankguard run`. `function` is the resilient function."""
        self.function = function
        self.framework = framework
        self.monitor = monitor
        self.local_buffers = local_buffers
        self.callbacks = CallbackRunner(callbacks, monitor)
        self.generators = global_generators(framework.global_generators())
        self.setup_replay = SetupReplay(self.generators, local_buffers)
        self.used_iterators: weakref.WeakSet[Iterator[object]] = weakref.WeakSet()  # by earlier attempts


class _NothingFound(FoundState):
    def __init__(self) -> None:
        self.made_between_loops = {}

    def enter_loop(self, index: int, loader: object, replayed: Callable[[str], bool]) -> None:
        pass

    def leave_loop(self) -> None:
        pass

    def between_steps(self, step: int) -> None:
        pass

    def note_update(self, entering: bool) -> None:
        pass

    def claim_items(self, keys: Iterable[str]) -> set[str]:
        return set(keys)

    def restore(self, local_state: LocalState) -> None:
        pass

    def restore_again(self, local_state: LocalState) -> None:
        pass

    def small_values(self) -> LocalState:
        return {}

    def put_back(self, entries: LocalState) -> None:
        pass

    def written_by(self, uses: object, entries: LocalState) -> set[str]:
        return set()


class Attempt:
    def __init__(
        self,
        runtime: WorkerRuntime,
        exchange: Exchange,
        share: Share,
        state: ResumeState | None = None,
        on_resumed: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_resumed` is called once the script's objects hold `state`, so that its copy is no longer needed."""
        monitor = runtime.monitor
        self.runtime = runtime
        self.objects = runtime.framework.enter()
        self.protected = Protected(self.objects, runtime.framework, monitor.advise)
        self.committer = Committer(
            monitor, runtime.framework.group, self.objects, self.protected, runtime.local_buffers, exchange
        )
        self.committer.saver.owners.append(runtime.generators)
        self.found: FoundState = _NothingFound()
        self.committer.saver.owners.append(History(self.found))
        self.repair = Repair(
            state, monitor, runtime.callbacks, self.objects, self.protected, self.committer, self.found, on_resumed
        )
        self.loops = LoopRunner(
            monitor, self.committer, self.objects, self.protected, self.repair, runtime.setup_replay, self.found
        )
        self.collectives = ObjectCollectives(monitor, self.objects, share)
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
                self.committer.saver.owners.remove(other)
        if resumable is None:
            resumable = self._new_resumable(loader)
            self.committer.saver.owners.append(resumable)
        resumable.end_epoch()
        self._resumables = [*kept, resumable]
        return resumable

    def unhook(self) -> None:
        """The function has returned: its objects are the script's again."""
        self.objects.unhook()

    def close(self) -> None:
        """The function has failed."""
        self.loops.close()
        for resumable in self._resumables:
            resumable.close()
        self.objects.close()
        self.runtime.used_iterators.update(self._iterators)
        self.runtime.setup_replay.leave()

    def _new_resumable(self, loader: Iterable[object]) -> ResumableLoader:
        if isgenerator(loader):
            if loader in self.runtime.used_iterators:
                raise UsageError(
                    "job.batches() got a generator that was used before the fault; make it inside the function"
                )
            self._iterators.append(loader)
        framework = self.runtime.framework
        key = f"{LOADER}{self.loops.begun}"
        generators = RngSet(self.runtime.generators.members | find_generators(loader, key, framework.generator))
        resumable = framework.resumable(loader, key, generators, self.protected.generator_objects())
        return resumable or make_resumable(loader, key, generators, self.objects)
