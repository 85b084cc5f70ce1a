"""Which iteration of an outer loop the script is in, in a form that a later attempt can find again."""

import copy
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from rankguard.errors import UsageError

RANGE_ITERATOR = type(iter(range(0)))
_LEADING_ITERATIONS = 1000  # at most so many may come before the first that starts a loop of the job
_LABEL_WIDTH = 16

Iteration = tuple[str, int, int]


@dataclass
class Position:
    """One iteration of an outer loop. A label has digests of the numbers and strings in a for loop's variables."""

    loop: str  # a name that outlasts most edits of the script
    first_index: int  # of the job's first loop in this run of the outer loop
    turn: int = 0  # iterations since the one that started that loop
    first_label: list[int] = field(default_factory=list)  # of that iteration
    label: list[int] = field(default_factory=list)
    is_last: bool = False  # its range has no further number

    @property
    def iteration(self) -> Iteration:
        return self.loop, self.first_index, self.turn

    @property
    def run(self) -> tuple[str, int]:
        return self.loop, self.first_index


def another_path(position: Position) -> UsageError:
    function, targets, _ = position.loop.split(":")
    loop = f"`for {targets.replace(',', ', ')}`" if targets else "outer"
    return UsageError(
        f"the job resumes in iteration {position.turn + 1} of the {loop} loop in {function}(), but entered again the "
        "script does not come there. Keep the names of that function and of the loop's variables, and let it run "
        "over the same values; more may follow them"
    )


def advance(iterator: Iterator[object], wanted: Position, done: int | None) -> None:
    """Its next item is then the wanted one. `done` is the turn that it has given last, if any."""
    limit = wanted.turn + _LEADING_ITERATIONS
    if type(iterator) is RANGE_ITERATOR and wanted.label:  # it may start elsewhere now, as in range(job.epoch, n)
        count = _find(copy.copy(iterator), wanted.label, limit)
    elif done is not None:
        count = wanted.turn - done - 1
    else:
        count = None if _find(iterator, wanted.first_label, _LEADING_ITERATIONS) is None else wanted.turn - 1
    if count is None or sum(1 for _ in islice(iterator, count)) < count:
        raise another_path(wanted)


def _find(iterator: Iterator[object], label: list[int], limit: int) -> int | None:
    """Takes items up to the one with this label, and returns how many came before it."""
    labels = (label_of([item]) for item in islice(iterator, limit))
    return next((count for count, found in enumerate(labels) if set(label) <= set(found)), None)


def label_of(values: Sequence[object]) -> list[int]:
    label = []
    for value in values[:_LABEL_WIDTH]:
        if type(value) in (int, str):
            label.append(zlib.crc32(repr(value).encode(errors="replace")))
        elif isinstance(value, tuple):
            label += label_of(value)
    return label
