"""`with job.attempt():`, which ends a broken step without ending its loop. The loop then recovers where it is."""

import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Protocol

from rankguard.worker.interpreter.bytecode import flow_of
from rankguard.worker.interpreter.consumer import Consumer, is_caught_by_name
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.monitor.stop_protocol import Interrupted
from rankguard.worker.phases import Phase

_ENTERED_AGAIN = "so a fault enters the resilient function again, as it does with no such block"


class InLoopRecovery(Protocol):
    """What a loop asks of the worker's recovery."""

    has_attempt_blocks: bool

    def note_attempt_block(self) -> None: ...

    def note_fault(self, error: BaseException) -> bool:
        """Reports it, and returns whether the rank may stay in its loop."""

    def recover_in_loop(self) -> None:
        """Returns once the state is restored in place. Raises if the function has to be entered again."""


class AttemptBlock:
    """One object serves all blocks of an attempt. It does nothing without a `recovery`."""

    def __init__(
        self, monitor: Monitor, recovery: InLoopRecovery | None, script_frames: Callable[[], list[FrameType]]
    ) -> None:
        self.is_broken = False  # a fault has been reported, and the loop has yet to recover
        self.was_used = False
        self._monitor = monitor
        self._recovery = recovery
        self._script_frames = script_frames
        self._consumer: Consumer | None = None  # while a loop runs that can recover in place
        self._is_own_loop = False  # the same, for one that calls the steps itself
        self._obstacle = ""
        self._is_checked = False
        self._depth = 0

    @property
    def is_on(self) -> bool:
        can_stay = self._is_own_loop or self._consumer is not None
        return can_stay and self._recovery is not None and self._recovery.has_attempt_blocks

    def enter_loop(self, consumer: Consumer) -> None:
        self._obstacle = _obstacle_in(consumer)
        self._consumer = consumer if self._recovery and not self._obstacle else None
        self._is_checked = False

    def enter_own_loop(self) -> None:
        self._is_own_loop = True

    def leave_loop(self) -> None:
        self._is_own_loop = False
        self._consumer = None
        self._monitor.stop.awaits_block = False

    def catch(self, error: BaseException) -> bool:
        """Reports it and returns True, if the loop is to recover from it. It must then go no further."""
        if self.is_broken:
            return True
        if not (self.is_on and self._recovery and isinstance(error, Exception | Interrupted)):
            return False
        if isinstance(error, Exception) and is_caught_by_name(error, self._script_frames()):
            return False
        self.is_broken = self._recovery.note_fault(error)
        return self.is_broken

    def drop_temporaries(self) -> None:
        if self._consumer:
            self._consumer.drop_temporaries()

    def __enter__(self) -> None:
        self._depth += 1
        self._monitor.stop.awaits_block = False
        if not self._is_checked and self._recovery and self._monitor.phases.current is Phase.STEP:
            self._is_checked = True
            self.was_used = self._recovery.has_attempt_blocks
            self._recovery.note_attempt_block()
            self._check(sys._getframe(1))

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self._depth -= 1
        if self._depth or not self._consumer:
            return False
        self._monitor.stop.awaits_block = self._is_checked
        if error is None:
            return False
        frame = sys._getframe(1)
        return not self._consumer.code_follows(frame, frame.f_lasti) and self.catch(error)

    def _check(self, frame: FrameType) -> None:
        if self._obstacle:
            self._monitor.advise(f"job.attempt() cannot keep a loop {self._obstacle}, {_ENTERED_AGAIN}")
        elif self._consumer:
            flow = flow_of(frame.f_code)
            (first, *_) = flow.normal[flow.instruction_at(frame.f_lasti).offset]
            if first in flow.handlers and self._consumer.code_follows(frame, flow.handlers[first]):
                self._monitor.advise(
                    f"code follows the block of job.attempt() in line {frame.f_lineno} of {frame.f_code.co_filename}. "
                    f"It must not run for a broken step, {_ENTERED_AGAIN}. Move that code into the block."
                )


def _obstacle_in(consumer: Consumer) -> str:
    if consumer.loop is None:
        return "that is no `for` loop"
    if consumer.wrappers_with_position:
        return f"inside {consumer.wrappers_with_position[0]}()"
    return "whose generator has code after its `yield`" if consumer.acts_after_steps else ""
