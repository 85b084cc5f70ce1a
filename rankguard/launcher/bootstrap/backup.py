"""Undoes what a process cannot undo, such as an import: a copy that was forked beforehand goes on in its place."""

import os
import signal
from collections.abc import Callable

from rankguard.launcher.system.linux import die_with_parent


def try_with_backup(action: Callable[[], str]) -> str:
    """`action` returns an objection, or nothing. An objection is returned in a process in which it has never run."""
    reader, writer = os.pipe()
    backup = os.fork()
    if not backup:
        die_with_parent()
        os.close(writer)
        with os.fdopen(reader, "rb") as pipe:
            if not (said := pipe.read()):  # the parent has died
                os._exit(0)
            return said.decode(errors="replace")
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        if objection := action():
            pipe.write(objection.encode(errors="replace"))
        else:
            os.kill(backup, signal.SIGKILL)
    os.waitpid(backup, 0)
    if objection:
        os._exit(0)
    return ""
