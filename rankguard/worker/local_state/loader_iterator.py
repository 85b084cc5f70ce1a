"""What `iter(loader)` gives the script, and how an iterator that is replayed keeps those that it has inside."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from rankguard.state.format.local_state import LocalState
from rankguard.worker.local_state.entries import join_entries, split_entries
from rankguard.worker.local_state.loader_position import ATTRIBUTES, ResumableLoader
from rankguard.worker.local_state.reach import held_by
from rankguard.worker.local_state.taken_items import TakenItems

T = TypeVar("T")

_OUTER: "ContextVar[InnerLoaders | None]" = ContextVar("outer", default=None)  # while its iterator is advanced


class LoaderIterator:
    """One epoch of a loader, which knows its position."""

    def __init__(self, loader: Any, resumable: ResumableLoader, keeps_state: bool) -> None:
        """With `keeps_state` the loader's next epoch depends on this one, and may have the same `resumable`."""
        self.loader = loader
        self.resumable = resumable
        self.keeps_state = keeps_state
        self.taken = 0  # by the script, in this process
        self.has_ended = False
        self.taken_items: TakenItems | None = None

    def __iter__(self) -> "LoaderIterator":
        return self

    def __next__(self) -> Any:
        return self.taken_items.take(self._advance) if self.taken_items else self._advance()

    def _advance(self) -> Any:
        outer = _OUTER.get()
        batches = outer.take(self) if outer else self.next_batch()
        if not batches:
            self.has_ended = True
            raise StopIteration
        self.taken += 1
        return batches[0]

    def next_batch(self) -> list[Any]:
        """Empty at the end."""
        if self.has_ended:
            return []
        if not (self.resumable.is_open or self.resumable.exhausted):  # an ignored one may outlive a fault
            self.go_to(self.position())
        try:
            return self.resumable.next_batches(1)
        except Exception:  # the script may leave out a batch that does not load
            self.resumable.position += 1
            raise

    def begin(self) -> None:
        self.has_ended = False
        outer = _OUTER.get()
        if not outer or outer.may_open(self):
            self.resumable.end_epoch()
            self.resumable.begin_epoch(1)

    def position(self) -> bytes:
        return position_of(self.resumable)

    def go_to(self, position: bytes) -> None:
        self.has_ended = False
        if self.taken_items:
            self.taken_items.drop()
        if not self.resumable.is_open or position != self.position():
            self.resumable.close()
            self.resumable.load(split_entries(position))
            self.resumable.reopen()


def running_outer() -> "InnerLoaders | None":
    return _OUTER.get()


def position_of(resumable: ResumableLoader) -> bytes:
    entries: LocalState = {}
    resumable.note_state()
    resumable.save(entries)
    return join_entries(entries)


class InnerLoaders:
    """Where the loaders inside an iterator stood at its start. Other state may have been put back before its replay."""

    def __init__(self, iterator: object) -> None:
        members: Any = held_by(iterator)
        self.open: list[LoaderIterator] = [member for member in members if issubclass(type(member), LoaderIterator)]
        self.stored = b""
        self._starts: LocalState = {}
        self._opened: list[int] = []  # those that keep state, by id
        self._is_at_start = False

    def note_start(self) -> None:
        self._starts = {f"open {index}": inner.position() for index, inner in enumerate(self.open)}
        self._opened = []
        self._is_at_start = True
        self.stored = join_entries(self._starts)

    def rewind(self) -> None:
        """To the start that is in `stored`."""
        self._starts = split_entries(self.stored)
        self._opened = []
        self._is_at_start = False
        for index, inner in enumerate(self.open):
            if start := self._starts.get(f"open {index}"):
                inner.go_to(start)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """The function opens or advances the outer iterator."""
        token = _OUTER.set(self)
        try:
            return function(*arguments)
        finally:
            _OUTER.reset(token)

    def take(self, inner: LoaderIterator) -> list[Any]:
        token = _OUTER.set(None)  # its dataset may have a loader of its own
        try:
            batches = inner.next_batch()
        finally:
            _OUTER.reset(token)
        if self._is_at_start and not inner.taken and inner in self.open:
            self._note_attributes(inner)
        return batches

    def may_open(self, inner: LoaderIterator) -> bool:
        if inner.keeps_state and id(inner.loader) not in self._opened:
            name = f"opened {len(self._opened)}"
            self._opened.append(id(inner.loader))
            if name in self._starts:
                inner.go_to(self._starts[name])
            else:
                self._starts[name] = inner.position()
                self.stored = join_entries(self._starts)
        return True

    def _note_attributes(self, inner: LoaderIterator) -> None:
        """Which of them its sampler changes shows only with the first batch."""
        name = f"open {self.open.index(inner)}"
        entries = split_entries(self._starts[name])
        entries |= {key: inner.resumable.attributes.stored for key in entries if key.endswith(ATTRIBUTES)}
        self._starts[name] = join_entries(entries)
        self.stored = join_entries(self._starts)
