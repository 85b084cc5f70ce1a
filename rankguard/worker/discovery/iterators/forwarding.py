"""A generator that only passes on a loader's batches, as `while True: yield from loader`, needs no replay.

It is run forward on one batch given again and again, and the loader's last iterator then goes to its position.
"""

import inspect
import itertools
import json
from collections.abc import Iterator
from typing import Any

from rankguard.state.format.local_state import LocalState
from rankguard.worker.local_state.loader_iterator import InnerLoaders, LoaderIterator
from rankguard.worker.local_state.reach import held_by

_STATELESS = (enumerate, itertools.count, itertools.repeat, type(iter(range(0))), LoaderIterator)
_UNSET = object()


class Forwarding(InnerLoaders):
    """Watches whether the generator does so. The names of its entries are stored in checkpoints."""

    def __init__(self, iterator: Any) -> None:
        super().__init__(iterator)
        self.only_forwards = inspect.isgenerator(iterator)
        self._generator = iterator
        self._current: LoaderIterator | None = None
        self._batches: list[Any] = []  # that the running call has taken
        self._count = 0  # of the batches from `_current`
        self._epochs: list[list[int]] = []  # of those that have ended: a number of batches, and how many had it
        self._variables = self._read_variables()
        self._skipped: Iterator[int] | None = None  # while it is run forward: the epochs' lengths
        self._length = 0
        self._example: list[Any] = []

    @property
    def has_loader(self) -> bool:
        return self._current is not None

    def entries(self) -> LocalState:
        assert self._current is not None
        return {"epochs": json.dumps(self._epochs).encode(), "epoch": self._current.position()}

    def take(self, inner: LoaderIterator) -> list[Any]:
        if inner is not self._current:
            self._turn_to(inner)
        if self._skipped and self._count == self._length:
            return []
        batches = self._example or super().take(inner)
        self._example = batches if self._skipped else []
        self._batches += batches
        self._count += len(batches)
        self.only_forwards &= not inner.resumable.problem
        return batches

    def may_open(self, inner: LoaderIterator) -> bool:
        return not self._example and super().may_open(inner)

    def note_item(self, item: object) -> None:
        """After each call."""
        batches = self._batches
        self._batches = []
        self.only_forwards = self.only_forwards and len(batches) == 1 and self._has_only_counted(item, batches[0])
        if not self.only_forwards:
            self._variables = {}

    def run_forward(self, calls: int, entries: LocalState) -> None:
        lengths = (itertools.repeat(length, epochs) for length, epochs in json.loads(entries["epochs"]))
        self._skipped = itertools.chain.from_iterable(lengths)
        try:
            for _ in range(calls):
                self.call(next, self._generator, None)
                self._batches = []
        finally:
            self._skipped = None
            self._example = []
        self._variables = self._read_variables()
        if self._current is not None:
            self._current.go_to(entries["epoch"])

    def _turn_to(self, inner: LoaderIterator) -> None:
        if self._current is not None:
            self.only_forwards &= self._current.has_ended
            if self._epochs and self._epochs[-1][0] == self._count:
                self._epochs[-1][1] += 1
            else:
                self._epochs.append([self._count, 1])
        self._current = inner
        self._count = 0
        self._length = next(self._skipped, -1) if self._skipped else -1

    def _has_only_counted(self, item: object, batch: object) -> bool:
        """Whether the generator has kept nothing of the batch, and the item is the batch or made of its members."""
        own = {id(batch), *map(id, _members(batch))}
        if id(item) not in own and not (_members(item) and all(_is_passed(part, own) for part in _members(item))):
            return False
        before = self._variables
        self._variables = self._read_variables()
        for name, value in self._variables.items():
            old = before.get(name, _UNSET)
            if id(value) in own:
                self._variables[name] = _UNSET  # or it would keep the batch alive
            elif type(value) is int:
                if type(old) is int and value not in (0, old, old + 1):
                    return False
            elif not (isinstance(value, _STATELESS) or (value is old and not isinstance(value, list | dict | set))):
                return False
        return self._count > 1 or self._holds_no_other_iterator()

    def _holds_no_other_iterator(self) -> bool:
        """One such as `itertools.cycle` would keep the batches."""
        inner = (member for member in held_by(self._generator) if issubclass(type(member), Iterator))
        return all(member is self._generator or isinstance(member, _STATELESS) for member in inner)

    def _read_variables(self) -> dict[str, Any]:
        if not self.only_forwards or self._generator.gi_frame is None:
            return {}
        variables = self._generator.gi_frame.f_locals
        return {name: variables[name] for name in self._generator.gi_code.co_varnames if name in variables}


def _members(batch: object) -> list[object]:
    if isinstance(batch, dict):
        return list(batch.values())
    return list(batch) if isinstance(batch, list | tuple) else []


def _is_passed(part: object, own: set[int]) -> bool:
    return id(part) in own or type(part) is int
