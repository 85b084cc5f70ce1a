"""Warnings of the copies that a script's way of changing its state costs in each step."""

from collections.abc import Iterable, Mapping

from rankguard.state.format.local_state import CURSOR, FOLLOWS_DONOR, FOUND
from rankguard.state.format.tree import Packed, size_of
from rankguard.worker.monitor.base import Monitor

_UNDO_COST = "From now on each update first copies the protected state, so that a fault can undo it."
_NAMES_SHOWN = 3
_COSTLY_BYTES = 16 << 20


def note_collective(monitor: Monitor) -> None:
    monitor.advise(f"the block of job.update() runs a collective. {_UNDO_COST} Move it before the block to avoid that.")


def note_rank_specific_effect(monitor: Monitor, changed: Iterable[str]) -> None:
    if monitor.rank != 0:  # the names may differ between ranks, and one warning is enough
        return
    names = [entry for entry in changed if entry != CURSOR and not entry.startswith((FOLLOWS_DONOR, FOUND))]
    if len(names) > _NAMES_SHOWN:
        names = [*names[:_NAMES_SHOWN], "..."]
    shown = f" ({', '.join(names)})" if names else ""
    monitor.advise(f"the block of job.update() changes state that differs between ranks{shown}. {_UNDO_COST}")


def note_no_room_for_undo(monitor: Monitor) -> None:
    monitor.advise(
        "neither the device nor the host has room for a copy of the protected state, so a fault in the block of "
        "job.update() may take the job back to its last snapshot."
    )


def note_copies(monitor: Monitor, copies: Mapping[str, Packed]) -> None:
    if monitor.rank == 0 and size_of(copies) > _COSTLY_BYTES:
        names = ", ".join(repr(key.removeprefix(FOUND)) for key in copies)
        monitor.advise(
            f"the step changes {names} before job.update(). From now on each step first copies that state, so that "
            "a fault can undo the change. Move it into the block to avoid that."
        )
