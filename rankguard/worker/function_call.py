"""Calls the resilient function, with the script's own calls for process groups answered meanwhile."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

from rankguard.worker.frameworks.interface import ProcessGroups
from rankguard.worker.frameworks.own_calls import AcceptsOwnCalls
from rankguard.worker.job import Job

R = TypeVar("R")


def call_function(call: partial[R], job: Job, group: ProcessGroups) -> R:
    """`call` holds the resilient function, and the arguments that follow the job."""
    function = partial(call.func, job, *call.args, **call.keywords)
    return group.run_function(function) if isinstance(group, AcceptsOwnCalls) else function()


def release_groups(group: ProcessGroups) -> None:
    if isinstance(group, AcceptsOwnCalls):
        group.release()


def outcome_of(call: partial[R], job: Job, group: ProcessGroups) -> Callable[[], R]:
    """`sys.exit(0)` counts as a return, and is put off until the other ranks have finished too."""
    try:
        result = call_function(call, job, group)
    except SystemExit as exit_:
        if exit_.code:
            raise
        return partial(_raise, exit_)
    return lambda: result


def _raise(error: BaseException) -> NoReturn:
    raise error
