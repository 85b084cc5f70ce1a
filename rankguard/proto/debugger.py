"""Shows on the rank's status page when a process is stopped in pdb, or in a debugger that is built on it."""

import contextlib
import functools
import os
from collections.abc import Iterator
from types import ModuleType

from rankguard.common.after_import import AfterImport
from rankguard.proto.constants import CONTEXT_VARIABLE


def prepare() -> None:
    if CONTEXT_VARIABLE in os.environ:
        watch_pdb()


@functools.cache
def watch_pdb() -> None:
    """It imports next to nothing, since a worker calls it before its script."""
    AfterImport().add("pdb", _wrap_prompt)


def _wrap_prompt(pdb: ModuleType) -> None:
    interaction = pdb.Pdb.interaction  # every stop goes through it, and it returns when the script goes on

    @functools.wraps(interaction)
    def shown_interaction(*args: object, **kwargs: object) -> object:
        with _shown():
            return interaction(*args, **kwargs)

    pdb.Pdb.interaction = shown_interaction


@contextlib.contextmanager
def _shown() -> Iterator[None]:
    from rankguard.proto import standby, worker_context

    if ahead := standby.current():
        ahead.await_rank("stops in a debugger")
    if (page := worker_context.status_page()) is None:
        yield
        return
    outer = page.debugged_process  # pdb's `debug` command opens a prompt within a prompt
    page.debugged_process = os.getpid()
    try:
        yield
    finally:
        page.debugged_process = outer
