"""Cheap checks of the rule for scripts: shared state changes inside update(), a rank's own before it."""

from collections.abc import Iterable, Mapping

from rankguard.state.format.local_state import CURSOR, FOLLOWS_DONOR
from rankguard.worker.local_state.rng import GLOBAL
from rankguard.worker.monitor.base import Monitor

_UNDO_COST = "From now on each update first copies the protected state, so that a fault can undo it."
_NAMES_SHOWN = 3


def note_draws(monitor: Monitor, changed: Iterable[str], where: str) -> None:
    for entry in changed:
        if entry.startswith(GLOBAL):
            monitor.advise(
                f"the script draws random numbers from {entry.removeprefix(GLOBAL)} {where} job.update(); a "
                "repaired rank does not run that code, so draw them before the block"
            )


def note_changes_outside(monitor: Monitor, before: Mapping[str, object], now: Mapping[str, object]) -> None:
    for key, version in before.items():
        if now[key] != version:
            monitor.advise(
                f"{key!r} changes outside job.update(); after a fault that change may be made twice or not at "
                "all, so move it into the block, unless it is set from the step's number before the block"
            )


def note_collective(monitor: Monitor) -> None:
    monitor.advise(f"the block of job.update() runs a collective. {_UNDO_COST} Move it before the block to avoid that.")


def note_rank_specific_effect(monitor: Monitor, changed: Iterable[str]) -> None:
    if monitor.rank != 0:  # the names may differ between ranks, and one warning is enough
        return
    names = [entry for entry in changed if entry != CURSOR and not entry.startswith(FOLLOWS_DONOR)]
    if len(names) > _NAMES_SHOWN:
        names = [*names[:_NAMES_SHOWN], "..."]
    shown = f" ({', '.join(names)})" if names else ""
    monitor.advise(f"the block of job.update() changes state that differs between ranks{shown}. {_UNDO_COST}")
