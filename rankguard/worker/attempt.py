"""One call of the user's function: everything that a rank builds again if it cannot stay in its loop."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from inspect import isgenerator, unwrap
from types import FrameType
from typing import Any, Protocol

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
from rankguard.worker.loops.attempt_block import InLoopRecovery
from rankguard.worker.loops.between_loops import BetweenLoops
from rankguard.worker.loops.breaks import Breaks
from rankguard.worker.loops.loaders import Loaders
from rankguard.worker.loops.runner import LoopRunner
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.found_state import FoundState
from rankguard.worker.recovery.repair import Repair, ResumeEvents
from rankguard.worker.recovery.setup_collectives import SetupCollectives, SetupEvents
from rankguard.worker.recovery.state_transfer import ResumeState
from rankguard.worker.step.commit import Committer


class Recovery(InLoopRecovery, SetupEvents, ResumeEvents, Protocol):
    """What an attempt asks of the worker's recovery."""


class WorkerRuntime:
    """What lasts as long as the worker's process, through all attempts."""

    def __init__(
        self,
        framework: Framework,
        monitor: Monitor,
        callbacks: Sequence[Callback],
        local_buffers: LocalBuffers | None,
        function: Callable[..., object],
        recovery: "Recovery | None",
    ) -> None:
        """`local_buffers` and `recovery` are None without `rankguard run`. `function` is the resilient function."""
        self.recovery = recovery
        self.function = function
        self.script = ScriptCode(function)
        self.framework = framework
        self.monitor = monitor
        self.local_buffers = local_buffers
        self.callbacks = CallbackRunner(callbacks, monitor)
        self.generators = global_generators(framework.global_generators())
        self.search = SearchRuntime(function, self.script, self.script_frames, callbacks)
        self.setup_replay = SetupReplay(self.generators, local_buffers)
        self.setup_collectives = SetupCollectives(framework.group, recovery, lambda: self.setup_replay.next_loop)
        self.used_iterators: weakref.WeakSet[Iterator[object]] = weakref.WeakSet()  # by earlier attempts

    def await_rank(self) -> None:
        if self.recovery:
            self.recovery.await_rank()

    def script_frames(self) -> list[FrameType]:
        """The script's frames on the stack, from that of the resilient function."""
        function = unwrap(getattr(self.function, "func", self.function))
        code: Any = getattr(function, "__code__", None)  # with none, they start below the worker's frames
        return script_frames(self.script, code)


class Attempt:
    def __init__(
        self, runtime: WorkerRuntime, exchange: Exchange, share: Share, runner: type[LoopRunner] = LoopRunner
    ) -> None:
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
            monitor, runtime.callbacks, self.objects, self.protected, self.committer, self.found, runtime.recovery
        )
        self._between = BetweenLoops(
            monitor,
            self.committer,
            self.protected,
            self.found,
            self.repair,
            runtime.setup_replay,
            runtime.script_frames,
        )
        self._breaks = Breaks(monitor, self.committer, runtime.script_frames) if runtime.local_buffers else None
        # This becomes an owner of rank-local state, and must come after the found state among them.
        self.loops = self._new_loop_runner(runner)
        self.collectives = ObjectCollectives(monitor, self.objects, partial(runtime.setup_collectives.share, share))
        self._iterators: list[Iterator[object]] = []

    def begin(self, state: ResumeState | None) -> None:
        """Under `rankguard run`: the function is to set up, and then go on from this state."""
        self._note_point(state)
        self.repair.expect(state)
        self._between.begin(state, self.repair.resized)

    @property
    def is_past_outer_loop_start(self) -> bool:
        return self._between.is_past_outer_loop_start

    def restore_in_place(self, state: ResumeState) -> None:
        """For a rank that has stayed in its loop. Raises CannotStay."""
        self._note_point(state)
        self.loops.restore_in_place(state)

    def resumable_for(self, loader: Iterable[object]) -> ResumableLoader:
        index = self.loops.begun - 1
        resumes = self.repair.pending and index == self.committer.cursor.loop
        resumable = self.loops.loaders.open(loader, index, resumes)
        resumable.is_ignored = self.found.ignores(loader)
        return resumable

    def unhook(self) -> None:
        """The function has returned: its objects are the script's again."""
        self.runtime.setup_collectives.stop()
        self.found.unhook()
        self.objects.unhook()

    def close(self) -> None:
        """The function has failed."""
        self.runtime.setup_collectives.stop()
        self.loops.close()
        self.found.close()
        self.objects.close()
        self.runtime.used_iterators.update(self._iterators)
        self.runtime.setup_replay.leave()

    def _note_point(self, state: ResumeState | None) -> None:
        assert self._breaks
        self._breaks.ended_tail = state is not None and state.point is StepPoint.STEP_START

    def _new_loop_runner(self, runner: type[LoopRunner]) -> LoopRunner:
        runtime = self.runtime
        committer = self.committer
        self.repair.on_protect = self._between.note_setup_call
        loaders = Loaders(self._between, committer.saver.owners, self.new_resumable)
        if self._breaks:
            committer.saver.owners += [self._between, self._breaks]
        return runner(
            runtime.monitor,
            committer,
            self.protected,
            self.repair,
            runtime.setup_replay,
            self.found,
            self._between,
            loaders,
            self._breaks,
            runtime.recovery,
            runtime.script,
            runtime.setup_collectives,
        )

    def new_resumable(self, loader: Iterable[object], key: str) -> ResumableLoader:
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
