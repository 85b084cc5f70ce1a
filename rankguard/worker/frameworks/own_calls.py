"""For a framework whose scripts start and end their world group themselves, although rankguard has formed it."""

from collections.abc import Callable
from typing import Protocol, TypeVar, runtime_checkable

R = TypeVar("R")


@runtime_checkable
class AcceptsOwnCalls(Protocol):
    """What such a framework's ProcessGroups have besides."""

    def run_function(self, function: Callable[[], R]) -> R:
        """Runs the resilient function, in which those calls leave the groups as they are."""

    def release(self) -> None:
        """The function has returned on all ranks, so what it has asked to destroy can go."""
