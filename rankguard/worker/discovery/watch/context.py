"""Where a value is, which code has put it there, and what all nodes of an attempt share."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankguard.worker.discovery.iterators.following import Followed, Iterators
from rankguard.worker.discovery.script.reach import Reach
from rankguard.worker.discovery.values.coverage import Coverage
from rankguard.worker.discovery.values.encoding import Codec
from rankguard.worker.protected.item import Item


class Origin(enum.Enum):
    """Which code has put a value in its place, and so whether a later attempt has it without our help."""

    SETUP = enum.auto()  # it does
    REPLAYED = enum.auto()  # code between loops that runs again, though perhaps on other weights
    SKIPPED = enum.auto()  # code between loops that runs again only if it must
    STEP = enum.auto()

    @property
    def is_given(self) -> bool:
        return self in (Origin.SETUP, Origin.REPLAYED)


class Place(NamedTuple):
    path: str
    root: str  # the path of the variable that it is under
    names: tuple[str, ...]  # of the variable and the attributes on the way
    depth: int = 0
    in_data_source: bool = False
    in_state_dict: bool = False  # whose containers are made anew for each reading


class Problem(NamedTuple):
    """Something that cannot come back after a fault."""

    place: Place
    why: str
    cure: str = "pass what changes in it to job.protect()"


@dataclass
class Context:
    """It outlasts the tree, which is built again after a restore."""

    codec: Codec
    coverage: Coverage
    reach: Reach
    iterators: Iterators
    is_ignored: Callable[[Place], bool] = lambda place: False
    # Whether a function's cell is a variable that is watched in its frame.
    is_shadowed: Callable[[Any, str], bool] = lambda function, name: False
    note_type: Callable[[str, object], None] = lambda path, value: None
    problems: list[Problem] = field(default_factory=list)
    shared: dict[str, Item] = field(default_factory=dict)  # by path: data that a shared item keeps
    followed: dict[int, Followed] = field(default_factory=dict)  # by the id of the iterator in the script's variable
    # By path: where the iterators stand that the loop's loader has advanced in this epoch. Its replay does so again.
    inside_loader: dict[str, bytes] = field(default_factory=dict)
    made_between_loops: dict[str, int] = field(default_factory=dict)
    loader: object = None  # of the running loop, which keeps its position itself
    loop: int = 0

    def note_made(self, place: Place) -> None:
        """Only running the code before this loop again can make what is there."""
        self.made_between_loops[place.path] = self.loop
