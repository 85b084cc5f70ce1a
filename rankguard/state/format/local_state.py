"""Rank-local state is a flat dict of named byte strings, its leaves."""

from typing import Protocol

import xxhash

LocalState = dict[str, bytes]

# What an update did to each leaf that it changed: new bytes, a copy of the leaf of that name, or removal.
Effect = dict[str, bytes | str | None]

# Checkpoints store leaves under these names, so the strings must never change.
CURSOR = "cursor"
PARTS = "parts"  # which of the shared state this rank holds; absent if it is all
NEVER_FINITE = "never finite"
BUFFER, MODES = "buffer/", "modes/"

# Leaves from a checkpoint have these until their rank has resumed. A fault may come when only some ranks have.
SAVED_RANKS = "saved ranks"  # how many saved it
RESIZED = "resized"  # the leaves are rank 0's, and only those that fit any number of ranks

# A loader's leaves are named LOADER, its number and an ending. These tell where all ranks stood in the data.
LOADER = "loader "
POSITION, BATCHING, LOADER_STATE = "/position", "/batching", "/state"

# Leaves that are equal among kin, and that the code after the update may change. A donor's are newest.
FOLLOWS_DONOR = "follows/"
_KEY_BYTES = 64


class LocalStateOwner(Protocol):
    def save(self, leaves: LocalState) -> None:
        """Adds this part's leaves."""

    def load(self, leaves: LocalState) -> None:
        """Takes those of its leaves that are there."""


def for_another_size(leaves: LocalState) -> LocalState:
    """What still means something in a job with another number of ranks."""
    return {RESIZED: b""} | {
        name: data
        for name, data in leaves.items()
        if name.startswith((CURSOR, SAVED_RANKS, BUFFER, MODES, FOLLOWS_DONOR))
        or (name.startswith(LOADER) and name.endswith((POSITION, BATCHING, LOADER_STATE)))
    }


def effect_between(before: LocalState, after: LocalState) -> Effect:
    """A moving average copies the rank's own buffers. Stated as a copy, that effect is the same on all ranks."""
    changed = {name: data for name, data in after.items() if before.get(name) != data}
    kept = {data[-_KEY_BYTES:]: name for name, data in after.items() if name not in changed}
    effect: Effect = {name: None for name in before if name not in after}
    for name, data in changed.items():
        source = kept.get(data[-_KEY_BYTES:])
        effect[name] = source if source is not None and after[source] == data else data
    return effect


def apply_effect(leaves: LocalState, effect: Effect) -> LocalState:
    result = {name: data for name, data in leaves.items() if name not in effect}
    for name, change in effect.items():
        if change is not None:
            result[name] = leaves[change] if isinstance(change, str) else change
    return result


def effect_digest(effect: Effect) -> int:
    digest = xxhash.xxh3_64()
    for name, change in effect.items():
        digest.update(name.encode())
        digest.update(change if isinstance(change, bytes) else repr(change).encode())
    return digest.intdigest()
