"""The checks and the messages that the code for each trainer has alike."""

import os

from rankguard.errors import UsageError


def refuse(what: str, advice: str) -> UsageError:
    return UsageError(f"rankguard.protect() does not support {what}. {advice}")


def check_version(library: str, installed: str, tested: str) -> None:
    """`tested` is a release, such as 2.6, which stands for all of its patches."""
    if not installed.startswith(f"{tested}."):
        raise refuse(f"{library} {installed}", f"It is tested with {tested}; install '{library}~={tested}.0'")


def check_ranks(trainer_ranks: int, advice: str) -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    if trainer_ranks != ranks:
        raise UsageError(f"the job has {ranks} ranks, but the trainer is set up for {trainer_ranks}. {advice}")
