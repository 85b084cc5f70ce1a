"""Notices that the script has left a loop with `break` or `return`, and remembers that for a later attempt."""

import functools
import gc
import inspect
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, GeneratorType

from rankguard.proto import control_pb2 as pb
from rankguard.state.format.local_state import FOLLOWS_DONOR, LocalState
from rankguard.worker.interpreter.bytecode import flow_of
from rankguard.worker.interpreter.flow import reachable
from rankguard.worker.interpreter.outer_loops.loop import OuterLoop, waiting_loop
from rankguard.worker.interpreter.tracer import Tracer
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.phases import Trigger
from rankguard.worker.step.commit import Committer

_ENTRY_NAME = FOLLOWS_DONOR + "left loop"  # checkpoints store it under this name
_RETURNED = b"returned"  # in place of the loop's index


class Breaks:
    """A LocalStateOwner. There is no vote at a break, since a rank may have work to do before it follows the others."""

    def __init__(self, monitor: Monitor, committer: Committer, script_frames: Callable[[], list[FrameType]]) -> None:
        self.ended_tail = False  # this rank saved the state that it resumes from after the step's last line
        self._monitor = monitor
        self._committer = committer
        self._cursor = committer.cursor
        self._script_frames = script_frames
        self._entry = b""
        self._driver: OuterLoop | None = None  # the for loop that takes the steps
        self._tracer: Tracer | None = None

    @property
    def may_follow(self) -> bool:
        """Whether the rest of this step has a way out of the loop."""
        driver = self._driver
        return driver is not None and _can_leave(driver.frame.f_code, driver.loop.head, driver.frame.f_lasti)

    def enter_loop(self, on_close: Callable[[], None]) -> None:
        """A progress bar in a variable keeps the loop's iterator alive, but its own ends with the for loop."""
        self._driver = waiting_loop(self._script_frames())
        if self._driver:
            iterator = self._driver.iterator
            for wrapper in (iterator, *gc.get_referents(iterator)):
                if isinstance(wrapper, GeneratorType) and wrapper.gi_running:
                    weakref.finalize(wrapper, on_close)
                    break

    def await_script(self, then: Callable[[bool], None]) -> None:
        """An exception closes an iterator too. `then` is told at the script's next instruction if it was a break."""

        def on_instruction(frame: FrameType, offset: int) -> None:
            self.stop()
            then(offset not in flow_of(frame.f_code).handlers.values())

        self.stop()
        frames = [frame for frame in self._script_frames() if not frame.f_code.co_flags & inspect.CO_GENERATOR]
        self._tracer = Tracer(frames, on_instruction)

    def stop(self) -> None:
        self._driver = None
        if self._tracer:
            self._tracer.stop()
            self._tracer = None

    def end_loop(self, after_commit: bool) -> None:
        """A step that was left before its update needs no note: a later attempt runs it again, and leaves it again."""
        self._monitor.phases.fire(Trigger.NEXT)
        if after_commit:
            self._entry = self._loop_entry
        self._committer.leave_loop(after_commit)
        self._cursor.ended = True
        self._monitor.phases.fire(Trigger.END_LOOP)
        if after_commit:
            self._monitor.page.phase = pb.TAIL  # by this the controller knows a rank that has left its loop alone

    def note_return(self) -> None:
        """The last checkpoint is to count the loop as unfinished, since the next launch may have a higher limit."""
        saver = self._committer.saver
        if self._entry == self._loop_entry:
            saver.state = saver.state | {_ENTRY_NAME: _RETURNED}

    def agree(self) -> None:
        """As the job resumes: ends the loop if a rank had left it, and none had gone on."""
        had_left = self._entry == self._loop_entry or (self._cursor.ended and self._entry != _RETURNED)
        rows = self._committer.exchange([int(had_left), int(self.ended_tail and not had_left)])
        any_left, any_went_on = map(any, zip(*rows, strict=True))
        self._cursor.ended = any_left and not any_went_on

    def forget_if_open(self) -> None:
        if not self._cursor.ended:
            self._entry = b""

    def save(self, local_state: LocalState) -> None:
        if self._entry:
            local_state[_ENTRY_NAME] = self._entry

    def load(self, local_state: LocalState) -> None:
        self._entry = local_state.get(_ENTRY_NAME, b"")

    @property
    def _loop_entry(self) -> bytes:
        return str(self._cursor.loop).encode()


@functools.cache
def _can_leave(code: CodeType, head: int, offset: int) -> bool:
    flow = flow_of(code)
    following = reachable([flow.instruction_at(offset).offset], lambda at: () if at == head else flow.normal[at])
    return any(flow.depths[at] < flow.depths[head] for at in following)  # the iterator is off the stack
