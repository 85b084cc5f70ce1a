"""Lets a rank set up with no peer: the collectives outside its loops get the results that they had with peers.

Only a job with job.attempt() needs that. In any other, all ranks set up again together.
"""

import contextlib
import enum
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, Protocol, cast

import xxhash

from rankguard.common import redirection
from rankguard.state.format.device_buffer import all_fetched
from rankguard.state.format.hashing import hashes_of
from rankguard.state.memory.setup_record import SetupRecord
from rankguard.worker.comm.exchange import Share
from rankguard.worker.frameworks.interface import Collective, Effect, ProcessGroups
from rankguard.worker.interpreter.frames import is_of_worker

_SMALL_BYTES = 64 << 10
_MOST_BETWEEN_LOOPS = 256  # small ones, from the end of one loop to the start of the next


class Mode(enum.Enum):
    PASS = enum.auto()
    RECORD = enum.auto()
    REPLAY = enum.auto()
    GUESS = enum.auto()  # the process is a standby, and does not know whose record will be its own


class SetupEvents(Protocol):
    def await_rank(self) -> None: ...

    def without_taking_rank(self) -> contextlib.AbstractContextManager[None]:
        """A standby does not take its rank in the block."""

    def set_up_with_peers(self) -> NoReturn:
        """The record lacks a result, so all ranks have to enter the function again."""

    def advise(self, text: str) -> None: ...


class SetupCollectives:
    """A process has one."""

    def __init__(self, group: ProcessGroups, events: SetupEvents | None, next_loop: Callable[[], int]) -> None:
        """With no `events`, it lets all pass."""
        self.record: SetupRecord | None = None
        self.may_guess = False
        self.is_of_trainer = False
        self._group = group
        self._events = cast(SetupEvents, events)
        self._next_loop = next_loop
        self._mode = Mode.PASS
        self._intercepting: contextlib.ExitStack | None = None
        self._without_peers = contextlib.ExitStack()
        self._calls: Counter[int] = Counter()  # by the place in the script, since the last loop
        self._counted_before_loop = 0
        self._guesses: dict[int, list[int]] = {}  # the digests of each, by key

    def set_mode(self, mode: Mode) -> None:
        self._mode = mode
        self._without_peers.close()
        if mode in (Mode.REPLAY, Mode.GUESS):
            self._without_peers.enter_context(self._group.without_peers())

    def start(self) -> None:
        """The script's code outside the loops is about to run."""
        self._calls.clear()
        if self._mode is not Mode.PASS and not self._intercepting:
            self._intercepting = contextlib.ExitStack()
            self._intercepting.enter_context(self._group.intercepting(self._handle))

    def stop(self) -> None:
        if self._intercepting:
            self._intercepting.close()
            self._intercepting = None

    def take_guesses(self) -> dict[int, list[int]]:
        guesses = self._guesses
        self._guesses = {}
        return guesses

    def are_recorded(self, guesses: dict[int, list[int]]) -> bool:
        assert self.record
        recorded: Any = [self.record.get(key) for key in guesses]
        return [result and result[0] for result in recorded] == list(guesses.values())

    def share(self, share: Share, data: bytes) -> list[bytes]:
        """For job.gather() and job.broadcast()."""
        if self._mode is Mode.GUESS:
            self._events.await_rank()
        if self._mode is Mode.PASS or not self._intercepting:
            return share(data)
        assert self.record
        key = self._next_key("share")
        if self._mode is Mode.REPLAY:
            return self.record.get(key) or self._events.set_up_with_peers()  # type: ignore[return-value]
        shared = share(data)
        if self._is_worth_recording(sum(map(len, shared))):
            self.record.put(key, shared)
        else:
            self.record.forget(key)
        return shared

    def _handle(self, collective: Collective) -> None:
        if self._mode is Mode.PASS:
            collective.run()
            return
        key = self._next_key(f"{collective.name} {collective.sizes()}")
        if self._mode is Mode.GUESS:
            with self._events.without_taking_rank():
                if self._mode is Mode.GUESS and self.may_guess and collective.guess():
                    self._guesses[key] = hashes_of(collective.read())
                    collective.skip()
                    return
            self._events.await_rank()
        if self.is_of_trainer and collective.guess():  # the model is restored later, whatever a wrapper is given now
            if self._mode is Mode.REPLAY:
                collective.skip()
            else:
                collective.run()
        elif self._mode is Mode.REPLAY:
            self._replay(key, collective)
        elif self._mode is Mode.RECORD and collective.effect in (Effect.WRITES, Effect.OFTEN_UNCHANGED):
            self._run_and_record(key, collective)
        else:
            collective.run()

    def _run_and_record(self, key: int, collective: Collective) -> None:
        """A large array that a broadcast leaves as it was, such as a pretrained model, costs only its digest."""
        assert self.record
        if not self._is_worth_recording(sum(collective.sizes())):
            self.record.forget(key)
            collective.run()
            return
        before = hashes_of(collective.read()) if collective.effect is Effect.OFTEN_UNCHANGED else []
        collective.run()
        collective.wait()
        outputs = collective.read()
        digests = hashes_of(outputs)
        is_kept = digests == before and sum(collective.sizes()) > _SMALL_BYTES
        has_room = is_kept or self.record.has_room_for(sum(collective.sizes()))
        if not (has_room and self.record.put(key, [digests, [] if is_kept else all_fetched(outputs)])):
            self.record.forget(key)
            self._events.advise(
                "the results of the set-up's collectives take too much memory to keep, so all ranks set up again when "
                "one is replaced. Start all ranks from the same weights, with one seed, to avoid that"
            )

    def _replay(self, key: int, collective: Collective) -> None:
        assert self.record
        if collective.effect is not Effect.NONE:
            recorded: Any = self.record.get(key)
            if not recorded or not (recorded[1] or recorded[0] == hashes_of(collective.read())):
                self._events.set_up_with_peers()
            for index, data in enumerate(recorded[1]):
                collective.write(index, data)
        collective.skip()

    def _is_worth_recording(self, size: int) -> bool:
        """Code between loops is mostly validation, which a later attempt leaves out."""
        return not self._next_loop() or (size <= _SMALL_BYTES and self._calls.total() <= _MOST_BETWEEN_LOOPS)

    def _next_key(self, what: str) -> int:
        """A later attempt runs only some of the code between loops, so a call is known by its place and count."""
        if self._counted_before_loop != self._next_loop():
            self._counted_before_loop = self._next_loop()
            self._calls.clear()
        stack = list(traceback.walk_stack(sys._getframe()))
        if self.is_of_trainer:  # the whole script is the set-up
            top = next((index for index, (frame, _) in enumerate(stack) if _starts_script(frame)), len(stack))
        else:
            top = max(index for index, (frame, _) in enumerate(stack) if is_of_worker(frame))
        lines = [(frame.f_code.co_qualname, line) for frame, line in stack[:top] if _marks_place(frame)]
        place = xxhash.xxh3_64_intdigest(repr([self._counted_before_loop, what, lines]).encode())
        self._calls[place] += 1
        return xxhash.xxh3_64_intdigest(b"%d" % self._calls[place], seed=place)


def _starts_script(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("rankguard.launcher.")


def _marks_place(frame: FrameType) -> bool:
    """The worker's own frames differ between a run with peers and one without. The trainer's count as a script's."""
    return not (is_of_worker(frame) or frame.f_code.co_filename == redirection.__file__)
