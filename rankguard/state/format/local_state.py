"""Rank-local state is a flat dict of named byte strings, which are called its entries."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import xxhash

LocalState = dict[str, bytes]

# What an update did to each entry that it changed: new bytes, a copy of the entry of that name, or removal.
Effect = dict[str, bytes | str | None]

NoteInexact = Callable[[str, str], None]  # takes the name of what a recovery may not bring back, and why

# Checkpoints store entries under these names, so the strings must never change.
CURSOR = "cursor"
PARTS = "parts"  # which of the shared state this rank holds; absent if it is all
NEVER_FINITE = "never finite"
BUFFER = "buffer/"
MODES = "modes/"
FOUND = "found/"  # state that the script did not name, by its path; shared items of that kind have such keys too
HISTORY = "history/"
INEXACT = "inexact"  # the names of what a recovery does not bring back

# State from a checkpoint has these until its rank has resumed. A fault may come when only some ranks have.
SAVED_RANKS = "saved ranks"  # how many saved it
RESIZED = "resized"  # the entries are rank 0's, and only those that fit any number of ranks

# A loader's entries are named LOADER, its number and an ending. These tell where all ranks stood in the data.
LOADER = "loader "
POSITION = "/position"
BATCHING = "/batching"
LOADER_STATE = "/state"

# Entries that are equal among replicas, and that the code after the update may change. A donor's are newest.
FOLLOWS_DONOR = "follows/"

_KEY_BYTES = 64  # of an entry's end, by which a copy of it is looked up


class LocalStateOwner(Protocol):
    def save(self, local_state: LocalState) -> None:
        """Adds its entries."""

    def load(self, local_state: LocalState) -> None:
        """Takes those of its entries that are there."""


@runtime_checkable
class KeepsEntries(Protocol):
    """An owner that gives a large entry again while cheap signs show no change, and so may learn of one late."""

    def report_to(self, note_inexact: NoteInexact) -> None:
        """That is told of each change that it learns of late."""

    def check(self, local_state: LocalState) -> None:
        """Reads all that it has not read at the last save, and corrects those of that save's entries that are stale."""


def for_another_size(local_state: LocalState) -> LocalState:
    """What still means something in a job with another number of ranks."""
    return {RESIZED: b""} | {
        name: data
        for name, data in local_state.items()
        if name.startswith((CURSOR, SAVED_RANKS, BUFFER, MODES, FOLLOWS_DONOR, FOUND, HISTORY, INEXACT))
        or (name.startswith(LOADER) and name.endswith((POSITION, BATCHING, LOADER_STATE)))
    }


def effect_between(before: LocalState, after: LocalState) -> Effect:
    """A moving average copies the rank's own buffers. Stated as a copy, that effect is the same on all ranks.

    A found variable is never taken for the source of a copy: two counters are often equal by chance, on one rank only.
    """
    changed = {name: data for name, data in after.items() if before.get(name) != data}
    sizes = set(map(len, changed.values()))
    kept = {
        data[-_KEY_BYTES:]: name
        for name, data in after.items()
        if len(data) in sizes and name not in changed and not name.startswith(FOUND)
    }
    effect: Effect = {name: None for name in before if name not in after}
    for name, data in changed.items():
        source = kept.get(data[-_KEY_BYTES:])
        effect[name] = source if source is not None and after[source] == data else data
    return effect


def apply_effect(local_state: LocalState, effect: Effect) -> LocalState:
    result = {name: data for name, data in local_state.items() if name not in effect}
    for name, change in effect.items():
        if change is not None:
            result[name] = local_state[change] if isinstance(change, str) else change
    return result


def effect_digest(effect: Effect) -> int:
    digest = xxhash.xxh3_64()
    for name, change in effect.items():
        digest.update(name.encode())
        digest.update(change if isinstance(change, bytes) else repr(change).encode())
    return digest.intdigest()
