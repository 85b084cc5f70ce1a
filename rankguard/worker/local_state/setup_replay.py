"""Makes the code outside the loops repeat itself: the generators at fixed points, and `job.once` results."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from rankguard.state.format.local_state import LocalState
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.worker.local_state.early_draws import EarlyDraws
from rankguard.worker.local_state.rng import RngSet


class SetupReplay:
    """A process has one. The generators are kept with the agent, so a replacement finds its predecessor's."""

    def __init__(self, generators: RngSet, local_buffers: LocalBuffers | None) -> None:
        self.generators = generators
        self._local_buffers = local_buffers
        self._results: dict[Hashable, tuple[Any, LocalState]] = {}
        self._calls: dict[Hashable, list[tuple[Callable[[], Any], Hashable]]] = {}  # of this attempt, by their code
        self._turns: Counter[Hashable] = Counter()
        self.next_loop = 0  # the index of the job's next loop

    def enter(self) -> None:
        if not self._restore(0):
            self._note(0)

    def enter_late(self, early: EarlyDraws) -> bool:
        """For a standby that has got its rank inside the function. False if it has drawn other numbers."""
        assert self._local_buffers
        if not self._local_buffers.read_setup_rng(0):
            self._local_buffers.write_setup_rng(0, early.at_entry)
        return early.adopt(self._local_buffers.read_setup_rng(0) or {})

    def forget_draws(self) -> None:
        """The functions of `once` that have drawn random numbers are to be called again."""
        self._results = {key: (result, drawn) for key, (result, drawn) in self._results.items() if not drawn}

    def leave(self) -> None:
        self._calls.clear()
        self._turns.clear()
        self.next_loop = 0

    def note_loop_end(self, loop: int) -> None:
        """Only for a job with no history of its loops."""
        self._note(loop + 1)

    def recall_loop_end(self, loop: int) -> None:
        self._restore(loop + 1)

    def once(self, function: Callable[[], Any], in_loop: bool, call: Callable[[Callable[[], Any]], Any]) -> Any:
        """Each attempt makes new lambdas, so a function is known by its code and by its turn since the last loop."""
        code = _code_of(function)
        calls = self._calls.setdefault(code, [])
        key = next((key for called, key in calls if called == function), None)
        if key is None and in_loop and calls:
            _, key = calls[0]
        repeated = key is not None
        if not repeated:
            stretch = (code, None if in_loop else self.next_loop)
            key = (stretch, self._turns[stretch])
            self._turns[stretch] += 1
            calls.append((function, key))
        if key not in self._results:
            before = self.generators.states()
            result = call(function)
            drawn = {name: state for name, state in self.generators.states().items() if state != before[name]}
            self._results[key] = (result, drawn)
        elif not repeated and not in_loop:
            self.generators.load(self._results[key][1])  # as if it had drawn its numbers again
        return self._results[key][0]

    def _note(self, index: int) -> None:
        if self._local_buffers:
            self._local_buffers.write_setup_rng(index, self.generators.states())

    def _restore(self, index: int) -> bool:
        states = self._local_buffers.read_setup_rng(index) if self._local_buffers else None
        if states:
            self.generators.load(states)
        return bool(states)


def _code_of(function: Any) -> Hashable:
    while isinstance(function, partial):
        function = function.func
    if code := getattr(function, "__code__", None):
        return (code.co_filename, code)
    return getattr(function, "__qualname__", type(function).__qualname__)
