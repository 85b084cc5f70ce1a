"""The commit vote: what each rank says, and what all of them conclude from it. The simulation runs this code too."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from rankguard.errors import BadResultOnAllRanks, PeerBadResult, ResultError, Spike, UsageError
from rankguard.faults.phrases import by_rank, disagreement

NO_LENGTH = -1


class Vote(NamedTuple):
    vote_kind: int
    length: int = NO_LENGTH  # of the loop that starts
    every_calls: int = 0  # how many job.every() calls came before that loop
    rounds: int = 0  # its epochs, or steps
    bad_value: int = 0  # the first argument of update() that is not finite, counted from 1
    last_effect: int = 0  # digest of what the commit before, and its tail, did to rank-local state
    last_block_effect: int = 0  # the same of its block alone, less what it did to found state
    tail_counts: int = 0  # this update's tail may change state, so it is part of the update
    is_unproven: int = 0  # this update may change found state that no update has changed yet
    state_bytes: int = 0  # of the shared state, when it was last read
    state: int = 0  # digest of the shared state, when that is compared
    spike: int = 0  # the first scalar that is far above its recent ones, counted from 1
    same_structure: int = 0  # the name of the ranks whose effects may stand in for this one's
    offered_item: int = 0  # digest of found state that is to become shared if all ranks have the same
    actions: int = 0  # bits of StepAction; only rank 0 is given any


def read_votes(rows: Sequence[Sequence[int]]) -> list[Vote]:
    """By rank. Neighbours that vote alike share one object, so a large job's vote runs no Python for each rank."""
    votes: list[Vote] = []
    for row, same in groupby(rows):
        votes += [Vote(*row)] * len(list(same))
    return votes


def without_repeats(votes: Sequence[Vote]) -> list[Vote]:
    """One for each run of equal ones. The first is still rank 0's."""
    return [vote for vote, _ in groupby(votes)]


def check_agreement(votes: Sequence[Vote], rank: int, step: int, spike_message: str = "") -> None:
    """Raises on every rank, or on none. Only the rank that is to report a bad value gets an error of its own."""
    distinct = without_repeats(votes)
    paths = {(vote.vote_kind, vote.length, vote.rounds, vote.every_calls) for vote in distinct}
    if len(paths) == 1 and not any(vote.bad_value or vote.spike for vote in distinct):
        return
    _check_same_path(votes, step)
    # A loss is passed before a gradient norm, which a bad loss on one rank spoils on all.
    if bad_values := [(vote.bad_value, voter) for voter, vote in enumerate(votes) if vote.bad_value]:
        argument, culprit = min(bad_values)
        everywhere = len(votes) > 1 and all(vote.bad_value == argument for vote in votes)  # as a mean over ranks is
        where = "all ranks alike" if everywhere else f"rank {culprit}"
        message = f"argument {argument} of job.update() is not finite on {where}"
        if rank != culprit:
            raise PeerBadResult(message)
        raise BadResultOnAllRanks(message) if everywhere else ResultError(message)
    if spikes := [(vote.spike, voter) for voter, vote in enumerate(votes) if vote.spike]:
        _, culprit = min(spikes)
        raise Spike(spike_message) if rank == culprit else PeerBadResult(f"a value spiked on rank {culprit}")


def effects_differ(votes: Sequence[Vote], in_block: bool = False) -> bool:
    """Whether the last update did different things to the rank-local state of ranks with the same structure."""
    if len(votes) == 1:
        return False
    structures = {vote.same_structure for vote in votes}
    effects = {(vote.same_structure, vote.last_block_effect if in_block else vote.last_effect) for vote in votes}
    return len(effects) > len(structures)


def _check_same_path(votes: Sequence[Vote], step: int) -> None:
    if len({vote.vote_kind for vote in votes}) > 1:
        raise UsageError(disagreement({voter: vote.vote_kind for voter, vote in enumerate(votes)}, step))
    if len({vote.length for vote in votes} - {NO_LENGTH}) > 1:
        lengths = _by_rank([vote.length for vote in votes])
        raise UsageError(
            f"ranks have different numbers of batches or steps: {lengths}. Give every rank the same number."
        )
    if len({vote.rounds for vote in votes}) > 1:
        epochs = _by_rank([vote.rounds for vote in votes])
        raise UsageError(f"ranks have different numbers of epochs: {epochs}. Give every rank the same number.")
    if len({vote.every_calls for vote in votes}) > 1:
        calls = _by_rank([vote.every_calls for vote in votes])
        raise UsageError(
            f"ranks make different numbers of job.every() calls: {calls}. Call it on all ranks, and test job.rank "
            "inside its function."
        )


def _by_rank(counts: Sequence[int]) -> str:
    return by_rank({rank: f"with {count}" for rank, count in enumerate(counts)})
