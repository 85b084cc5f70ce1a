"""Makes a standby wait for its rank when the script touches a variable that differs between ranks."""

import os
import sys
from collections.abc import Iterator
from typing import Any

from rankguard.launcher.bootstrap.standby.process import StandbyProcess

# These go through all variables, and keep only their own settings.
_SEARCH_FOR_THEIR_OWN = ("fsspec.config", "tqdm.utils", "urllib.request")


def guard_variables(standby: StandbyProcess) -> None:
    names = list(standby.assignment.rank_variables)
    _guard(standby, os.environ, names)
    _guard(standby, os.environb, list(map(os.fsencode, names)))


def _guard(standby: StandbyProcess, environment: Any, names: list[Any]) -> None:
    plain = type(environment)
    guarded = frozenset(names)

    def check(name: Any) -> None:
        if name in guarded:
            standby.stop_if_guarded(f"uses {os.fsdecode(name)}")

    # Every other method of a mapping comes down to these.
    class Guarded(plain):  # type: ignore[misc,valid-type]
        def __getitem__(self, name: Any) -> Any:
            check(name)
            return plain.__getitem__(self, name)

        def __setitem__(self, name: Any, value: Any) -> None:
            check(name)  # the assignment must not overwrite the script's value
            plain.__setitem__(self, name, value)

        def __delitem__(self, name: Any) -> None:
            check(name)
            plain.__delitem__(self, name)

        def __iter__(self) -> Iterator[Any]:
            if standby.is_guarded and _caller() not in _SEARCH_FOR_THEIR_OWN:
                standby.await_rank("reads all variables")
            return plain.__iter__(self)  # type: ignore[no-any-return]

    environment.__class__ = Guarded
    standby.guards.callback(setattr, environment, "__class__", plain)


def _caller() -> str:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
