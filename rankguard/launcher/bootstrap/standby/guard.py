"""Puts all parts of a standby's guard in place."""

import os

from rankguard.launcher.bootstrap.standby import libraries
from rankguard.launcher.bootstrap.standby.process import StandbyProcess
from rankguard.launcher.bootstrap.standby.variables import guard_variables


def start_guard(standby: StandbyProcess) -> None:
    """The assignment may come at any moment after the last line, and not before."""
    temporary_folder = libraries.temporary_folder()
    temporary_mark = os.urandom(6).hex()
    libraries.mark_temporary_files(standby, temporary_mark)
    libraries.guard_libraries(standby)
    guard_variables(standby)
    standby.start(temporary_folder, temporary_mark)
