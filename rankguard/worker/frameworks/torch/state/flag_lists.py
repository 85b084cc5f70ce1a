"""Rank-local entries with one byte for each module or parameter.

Entries go by the key of a protected item, since a later attempt may come across the items in another order.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from rankguard.state.format.local_state import FOUND, LocalState
from rankguard.worker.frameworks.torch.state.wrappers import WRAPPER

T = TypeVar("T")


class FlagLists(Generic[T]):
    """Lists by key, which may overlap. An entry has a byte for each member of one."""

    def __init__(self, entry: str) -> None:
        self._entry = entry
        self._lists: dict[str, list[T]] = {}
        self._may_grow: set[str] = set()
        self.members: dict[int, T] = {}  # by id
        self._covering: dict[str, list[T]] = {}  # by entry name; those that it takes to have every member

    def add(self, lists: Mapping[str, Iterable[T]], may_grow: bool = False) -> None:
        """Lists that may have another length in a later attempt are saved only for members that no other has."""
        self._may_grow.update(lists if may_grow else ())
        self._lists |= {key: list(members) for key, members in lists.items()}
        self.members = {}
        self._covering = {}
        for key, members in sorted(self._lists.items(), key=lambda pair: pair[0] in self._may_grow):
            if any(id(member) not in self.members for member in members):
                self._covering[f"{self._entry} of {key}"] = members
                self.members.update((id(member), member) for member in members)

    def save(self, local_state: LocalState, byte_of: Callable[[T], int]) -> None:
        for entry, members in self._covering.items():
            local_state[entry] = bytes(map(byte_of, members))

    def places(self) -> Iterator[tuple[str, T]]:
        """A name for each member's byte in what `save` writes."""
        for entry, members in self._covering.items():
            for index, member in enumerate(members):
                yield f"{index}{entry.removeprefix(self._entry)}", member

    def saved(self, local_state: LocalState) -> Iterator[tuple[str, T, int]]:
        """The members that it has a byte for, each between the name of that and its value."""
        for index, (member, byte) in enumerate(zip(self._named(), local_state.get(self._entry, b""), strict=False)):
            yield str(index), member, byte
        for key, members in self._lists.items():
            if len(data := local_state.get(f"{self._entry} of {key}", b"")) == len(members):
                for index, member in enumerate(members):
                    yield f"{index} of {key}", member, data[index]

    def _named(self) -> Iterable[T]:
        """The first release has one entry, for the items that the script named and then the models that it wrapped."""
        keys = [key for key in self._lists if not key.startswith(FOUND) and "." not in key]
        keys.sort(key=lambda key: key.startswith(WRAPPER))
        return {id(member): member for key in keys for member in self._lists[key]}.values()
