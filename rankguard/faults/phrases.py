"""Counts, lists of ranks and sentences about faults, which the launcher, the controller and the workers all use."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from rankguard.proto import control_pb2 as pb

_MOST_RUNS = 12
_MOST_NAMES = 8
_VOTE_PHRASES: dict[int, str] = {
    pb.NO_VOTE: "went on with step {step}",
    pb.START_LOOP: "began another loop after {steps}",
    pb.APPLY_STEP: "reached job.update() in step {step}",
    pb.SKIP_STEP: "skipped step {step}",
    pb.APPLY_WORK: "reached job.update() in job.every work after {steps}",
    pb.END_WORK: "finished job.every work without job.update() after {steps}",
    pb.END_EPOCH: "ran out of batches after {steps}",
    pb.END_LOOP: "ended the loop after {steps}",
    pb.RETURN: "returned from the function after {steps}",
}


def count(number: int, noun: str, plural: str = "") -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number} {plural or noun + 's'}"


def error_signature(fault: pb.Fault) -> str:
    """Its message without numbers: sizes, addresses, ranks and process ids vary when one error occurs twice."""
    return re.sub(r"0x[0-9a-f]+|[0-9.]+", "#", fault.message)


def rank_list(ranks: Iterable[int]) -> str:
    """As in "rank 2" and "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []  # of consecutive ranks
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    if len(parts) > _MOST_RUNS:
        parts[_MOST_RUNS:] = ["..."]
    noun = "rank" if len(ordered) == 1 else "ranks"
    return f"{noun} {', '.join(parts)}"


def by_rank(phrases: Mapping[int, str]) -> str:
    """Ranks with the same phrase share it; the smallest group comes first."""
    groups = defaultdict(list)
    for rank, phrase in phrases.items():
        groups[phrase].append(rank)
    ordered = sorted(groups.items(), key=lambda group: (len(group[1]), min(group[1])))
    return "; ".join(f"{rank_list(ranks)} {phrase}" for phrase, ranks in ordered)


def name_list(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(repr, names[:_MOST_NAMES])) + more


def not_exact(names: Sequence[str]) -> str:
    return f"NOT EXACT: {name_list(names)} did not come back" if names else "NOT EXACT"


def divergence(items: Sequence[str], outliers: Sequence[int], step: int) -> str:
    """What an audit found. `outliers` are the ranks that differ from the majority, if there is one."""
    found = f"an audit after {count(step, 'step')} found that {', '.join(map(repr, items[:5]))}"
    differs = "differs" if len(items) == 1 else "differ"
    if outliers:
        return f"{found} on {rank_list(outliers)} {differs} from the majority's"
    return f"{found} {differs} between the replicas, with no majority, so no culprit is known"


def left_loop(left: Sequence[int], stayed: Sequence[int]) -> str:
    return (
        f"{rank_list(left)} left {'its' if len(left) == 1 else 'their'} loop with break or return, and "
        f"{rank_list(stayed)} went on. All ranks must leave in the same step: decide by a value that they share."
    )


def disagreement(vote_kinds: Mapping[int, int], step: int) -> str:
    """Why ranks that stand at the same commit index cannot go on together."""
    left = [rank for rank, vote_kind in vote_kinds.items() if vote_kind in (pb.RETURN, pb.START_LOOP)]
    if 0 < len(left) < len(vote_kinds):
        return left_loop(left, [rank for rank in vote_kinds if rank not in left])
    doing = {
        rank: _VOTE_PHRASES[vote_kind].format(step=step, steps=count(step, "step"))
        for rank, vote_kind in vote_kinds.items()
    }
    if set(vote_kinds.values()) == {pb.END_WORK, pb.NO_VOTE}:
        waiting = rank_list(rank for rank, vote_kind in vote_kinds.items() if vote_kind == pb.NO_VOTE)
        return (
            f"only {waiting} ran a collective in job.every work after {count(step, 'step')}, and would wait for ever. "
            "A DDP wrapper runs one to share its buffers: to evaluate on one rank, call its .module."
        )
    if pb.END_EPOCH in vote_kinds.values():
        return f"ranks have different numbers of batches: {by_rank(doing)}. Give every rank the same number."
    if pb.SKIP_STEP in vote_kinds.values():
        return f"only some ranks skipped a step: {by_rank(doing)}. All ranks must skip a step, or none."
    return f"ranks took different paths: {by_rank(doing)}. All ranks must run the same loops and steps."


def cannot_resume(why: str) -> str:
    """The refusal of --resume_from. The launcher gives it if it can tell, and else the controller."""
    return f"--resume_from gives its state only to a resilient function, and {why}; remove the flag"


def cannot_inject(why: str) -> str:
    """The refusal of --inject. The launcher gives it if it can tell, and else the controller."""
    return (
        f"--inject works only in a resilient function's loop over job.steps() or job.batches(), and {why}; "
        "remove the flag, and kill a worker's process to try a fault"
    )
