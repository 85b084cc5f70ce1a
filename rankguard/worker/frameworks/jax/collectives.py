"""Sees where a set-up needs its peers, on a rank that sets up while they stay in their loops.

JAX's collectives are inside compiled programs, so no result is recorded. The set-up can only pass checks and barriers.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jax.experimental import multihost_utils

from rankguard.common.redirection import Redirection
from rankguard.state.format.tree import Raw
from rankguard.worker.frameworks.interface import CollectiveHandler, Effect
from rankguard.worker.frameworks.jax import private

_COLLECTIVE = re.compile(r" (all-|ragged-all-|reduce-scatter|collective-|send|recv)[a-z-]*\(")


@dataclass
class _Call:
    """A Collective that its caller runs, unless the handler skips it or raises."""

    name: str
    effect: Effect
    is_skipped: bool = False

    def run(self) -> None:
        pass

    def wait(self) -> None:
        pass

    def skip(self) -> None:
        self.is_skipped = True

    def sizes(self) -> list[int]:
        return []

    def read(self) -> list[Raw]:
        return []

    def write(self, index: int, data: Raw) -> None:
        pass

    def guess(self) -> bool:
        return False


class JaxCollectives:
    def __init__(self) -> None:
        self._handler: CollectiveHandler | None = None  # outside the loops

    @contextlib.contextmanager
    def intercepting(self, handler: CollectiveHandler) -> Iterator[None]:
        self._handler = handler
        try:
            yield
        finally:
            self._handler = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Only in this block does the handler get the programs, since looking at them takes time."""
        with private.before_first_runs(self._note_program), Redirection(multihost_utils.assert_equal, self._compare):
            yield

    def note_client_use(self, method: str) -> None:
        self._show(_Call(method, Effect.UNRECORDABLE))

    def _note_program(self, text: Callable[[], str]) -> None:
        if self._handler and has_collective(text()):
            self._show(_Call("program", Effect.UNRECORDABLE))

    def _compare(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """`device_put` to several ranks comes here, and so does `sync_global_devices`."""
        call = _Call("assert_equal", Effect.NONE)
        self._show(call)
        if not call.is_skipped:
            original(*args, **kwargs)

    def _show(self, call: _Call) -> None:
        if self._handler and threading.current_thread() is threading.main_thread():
            self._handler(call)


def has_collective(program: str) -> bool:
    return bool(_COLLECTIVE.search(program))
