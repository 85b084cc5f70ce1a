"""Cheap checks of the rule for scripts: shared state changes inside update(), a rank's own before it."""

import os
from collections.abc import Container, Iterable, Mapping

from rankguard.errors import UsageError
from rankguard.faults.phrases import rank_list
from rankguard.state.format.local_state import FOLLOWS_DONOR
from rankguard.worker.audit.replicas import Difference
from rankguard.worker.local_state.rng import GLOBAL
from rankguard.worker.monitor.base import Monitor

_UNDO_COST = "From now on each update first copies the protected state, so that a fault can undo it."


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


def note_donation(monitor: Monitor) -> None:
    monitor.advise(
        "the step donates protected arrays, so nearly every fault takes the job back to its last snapshot; "
        "set --snapshot_every=1 to lose at most one step, or do not donate them"
    )


def note_unequal_object(monitor: Monitor, key: str) -> None:
    monitor.advise(
        f"{key!r} has come to differ between ranks, so audits leave it out, and a repaired rank gets a peer's; "
        "use rankguard.per_rank() or rankguard.per_group()"
    )


def note_personal_effect(monitor: Monitor, changed: Iterable[str]) -> None:
    names = [entry for entry in changed if entry != "cursor" and not entry.startswith(FOLLOWS_DONOR)]
    shown = f" ({', '.join(names[:3])}{', ...' * (len(names) > 3)})" if names else ""
    if not monitor.rank:  # the names may differ between ranks, and one warning is enough
        monitor.advise(f"the block of job.update() changes state that differs between ranks{shown}. {_UNDO_COST}")


def check_replicas(monitor: Monitor, differences: Iterable[Difference], compared: Container[str], step: int) -> None:
    for difference in differences:
        key, first = difference.key, min(difference.digests)
        odd = [rank for rank, digest in difference.digests.items() if digest != difference.digests[first]]
        differs = f"on {rank_list(odd)} it differs from rank {first}'s" + (f" at step {step}" if step else "")
        if key in compared and len(difference.digests) < int(os.environ.get("WORLD_SIZE", "1")):
            raise UsageError(
                f"cannot protect {key!r}: {differs}, though its wrapper, mesh or rankguard.per_group() says that "
                f"{rank_list(difference.digests)} hold the same. Check that group."
            )
        if key in compared:
            raise UsageError(
                f"cannot protect {key!r}: {differs}, so no rank could repair another's. Mark what is each "
                "rank's own with rankguard.per_rank(), name the ranks that share it with rankguard.per_group(), or, "
                "with torch, wrap a model in DistributedDataParallel."
            )
        monitor.advise(f"{key!r} differs between ranks, but a repaired rank gets a peer's; use rankguard.per_rank()")
