"""One call of the user's function: everything that a recovery throws away and builds again."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from inspect import isgenerator, unwrap
from types import FrameType
from typing import Any

from rankguard.errors import UsageError
from rankguard.state.memory.local_buffers import LocalBuffers, StepPoint
from rankguard.worker.callbacks import Callback, CallbackRunner
from rankguard.worker.comm.exchange import Exchange, Share
from rankguard.worker.comm.object_collectives import ObjectCollectives
from rankguard.worker.discovery.found_state import Discovery
from rankguard.worker.discovery.search import SearchRuntime
from rankguard.worker.frameworks.interface import Framework
from rankguard.worker.interpreter.frames import script_frames
from rankguard.worker.interpreter.script_code import ScriptCode
from rankguard.worker.local_state.loader_kinds import make_resumable
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.local_state.rng import RngSet, find_generators, global_generators
from rankguard.worker.local_state.setup_replay import SetupReplay
from rankguard.worker.loops.between_loops import BetweenLoops
from rankguard.worker.loops.breaks import Breaks
from rankguard.worker.loops.loaders import Loaders
from rankguard.worker.loops.runner import LoopRunner
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.found_state import FoundState
from rankguard.worker.recovery.repair import Repair
from rankguard.worker.recovery.state_transfer import ResumeState
from rankguard.worker.step.commit import Committer


class WorkerRuntime:
    """What lasts as long as the worker's process, through all attempts."""

    def __init__(
        self,
        framework: Framework,
        monitor: Monitor,
        callbacks: Sequence[Callback],
        local_buffers: LocalBuffers | None,
        function: Callable[..., object],
    ) -> None:
        """`local_buffers` is None without `rankguard run`. `function` is the resilient function."""
        self.function = function
        self.script = ScriptCode(function)
        self.framework = framework
        self.monitor = monitor
        self.local_buffers = local_buffers
        self.callbacks = CallbackRunner(callbacks, monitor)
        self.generators = global_generators(framework.global_generators())
        self.search = SearchRuntime(function, self.script, self.script_frames, callbacks)
        self.setup_replay = SetupReplay(self.generators, local_buffers)
        self.used_iterators: weakref.WeakSet[Iterator[object]] = weakref.WeakSet()  # by earlier attempts

    def script_frames(self) -> list[FrameType]:
        """The script's frames on the stack, from that of the resilient function."""
        function = unwrap(getattr(self.function, "func", self.function))
        code: Any = getattr(function, "__code__", None)  # with none, they start below the worker's frames
        return script_frames(self.script, code)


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
        self.found = FoundState()
        if runtime.local_buffers:
            self.found = Discovery(
                runtime.search, runtime.framework, runtime.generators, monitor, self.protected, self.committer
            )
        self.repair = Repair(
            state, monitor, runtime.callbacks, self.objects, self.protected, self.committer, self.found, on_resumed
        )
        # This becomes an owner of rank-local state, and must come after the found state among them.
        self.loops = self._new_loop_runner(state)
        self.collectives = ObjectCollectives(monitor, self.objects, share)
        self._iterators: list[Iterator[object]] = []

    def resumable_for(self, loader: Iterable[object]) -> ResumableLoader:
        index = self.loops.begun - 1
        resumes = self.repair.pending and index == self.committer.cursor.loop
        resumable = self.loops.loaders.open(loader, index, resumes)
        resumable.is_ignored = self.found.ignores(loader)
        return resumable

    def unhook(self) -> None:
        """The function has returned: its objects are the script's again."""
        self.found.unhook()
        self.objects.unhook()

    def close(self) -> None:
        """The function has failed."""
        self.loops.close()
        self.found.close()
        self.objects.close()
        self.runtime.used_iterators.update(self._iterators)
        self.runtime.setup_replay.leave()

    def _new_loop_runner(self, state: ResumeState | None) -> LoopRunner:
        runtime = self.runtime
        monitor = runtime.monitor
        committer = self.committer
        buffers = runtime.local_buffers
        frames = runtime.script_frames
        between = BetweenLoops(
            monitor, committer, self.protected, self.found, self.repair, runtime.setup_replay, frames
        )
        self.repair.on_protect = between.note_setup_call
        loaders = Loaders(between, committer.saver.owners, self._new_resumable)
        breaks = None
        if buffers:
            ended_tail = state is not None and buffers.read(state.copy.commit_index)[0] is StepPoint.STEP_START
            breaks = Breaks(monitor, committer, frames, ended_tail)
            committer.saver.owners += [between, breaks]
            between.begin(state, self.repair.resized)
        return LoopRunner(
            monitor, committer, self.protected, self.repair, runtime.setup_replay, self.found, between, loaders, breaks
        )

    def _new_resumable(self, loader: Iterable[object], key: str) -> ResumableLoader:
        if isgenerator(loader):
            if loader in self.runtime.used_iterators:
                raise UsageError(
                    "job.batches() got a generator that was used before the fault; make it inside the function"
                )
            self._iterators.append(loader)
        framework = self.runtime.framework
        generators = RngSet(self.runtime.generators.members | find_generators(loader, key, framework.generator))
        resumable = framework.resumable(loader, key, generators, self.protected.generator_objects())
        return resumable or make_resumable(loader, key, generators, self.objects)
