"""The vote at the commit vote: what each rank says, and what all of them conclude from it."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rankguard.errors import BadResultOnAllRanks, ResultError, Spike, UsageError
from rankguard.faults.phrases import by_rank, disagreement
from rankguard.worker.frameworks.interface import Objects

NO_LENGTH = -1


class Vote(NamedTuple):
    vote_kind: int
    length: int = NO_LENGTH  # of the loop that starts
    works: int = 0  # how many job.every() calls came before it
    rounds: int = 0  # its epochs, or steps
    bad_value: int = 0  # the first argument of update() that is not finite, counted from 1
    last_effect: int = 0  # digest of what the commit before did to rank-local state
    state: int = 0  # digest of the shared state, when that is compared
    spike: int = 0  # the first scalar that is far above its recent ones, counted from 1
    same_structure: int = 0  # the name of the ranks whose effects may stand in for this one's
    orders: int = 0  # between-step actions; only rank 0 is given any


class Spiked(NamedTuple):
    position: int
    message: str


class PeerBadResult(ResultError):
    """Raised on the ranks whose own values were good."""


def as_int64(digest: int) -> int:
    return digest >> 1


def check_agreement(votes: Sequence[Vote], rank: int, step: int, spike: Spiked | None = None) -> None:
    """Raises on every rank, or on none. `spike` is this rank's."""
    if len({vote.vote_kind for vote in votes}) > 1:
        raise UsageError(disagreement({number: vote.vote_kind for number, vote in enumerate(votes)}, step))
    if len({vote.length for vote in votes} - {NO_LENGTH}) > 1:
        lengths = by_rank({number: f"with {vote.length}" for number, vote in enumerate(votes)})
        raise UsageError(
            f"ranks have different numbers of batches or steps: {lengths}. Give every rank the same number."
        )
    if len({vote.rounds for vote in votes}) > 1:
        epochs = by_rank({number: f"with {vote.rounds}" for number, vote in enumerate(votes)})
        raise UsageError(f"ranks have different numbers of epochs: {epochs}. Give every rank the same number.")
    if len({vote.works for vote in votes}) > 1:
        calls = by_rank({number: f"with {vote.works}" for number, vote in enumerate(votes)})
        raise UsageError(
            f"ranks make different numbers of job.every() calls: {calls}. Call it on all ranks, and test job.rank "
            "inside its function."
        )
    # A loss is passed before a gradient norm, which a bad loss on one rank spoils on all.
    if bad := [(vote.bad_value, number) for number, vote in enumerate(votes) if vote.bad_value]:
        argument, culprit = min(bad)
        everywhere = len(votes) > 1 and all(vote.bad_value == argument for vote in votes)  # as a mean over ranks is
        where = "all ranks alike" if everywhere else f"rank {culprit}"
        message = f"argument {argument} of job.update() is not finite on {where}"
        raise (
            (BadResultOnAllRanks if everywhere else ResultError)(message) if culprit == rank else PeerBadResult(message)
        )
    if spiked := [(vote.spike, number) for number, vote in enumerate(votes) if vote.spike]:
        culprit = min(spiked)[1]
        raise Spike(spike.message) if spike and culprit == rank else PeerBadResult(f"a value spiked on rank {culprit}")


def inspect_values(values: Sequence[object], objects: Objects) -> tuple[int, list[float]]:
    """The `bad_value` of a vote, and the scalars among the values."""
    scalars = []
    for position, value in enumerate(values, start=1):
        for finite, scalar in _inspect(value, objects):
            if not finite:
                return position, []
            if scalar is not None:
                scalars.append(scalar)
    return 0, scalars


def _inspect(value: object, objects: Objects) -> Iterator[tuple[bool, float | None]]:
    if found := objects.inspect(value):
        yield found
    elif isinstance(value, numbers.Real):
        yield math.isfinite(value), float(value)
    elif isinstance(value, np.ndarray | np.generic):
        yield bool(np.isfinite(value).all()), None
    elif isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _inspect(member, objects)
    elif value is not None:
        raise UsageError(f"job.update() takes tensors and numbers, not a {type(value).__qualname__}")
