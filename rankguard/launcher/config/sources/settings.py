"""Each option's value, from the strongest source that has one: flag, environment, file, Slurm, default."""

import enum
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rankguard.errors import UsageError
from rankguard.launcher.config.flags import FLAGS, Flag

_QUOTED_CHARACTERS = 120


class ValueSource(enum.IntEnum):
    DEFAULT = 0
    SLURM = 1
    FILE = 2
    ENVIRONMENT = 3
    FLAG = 4


@dataclass(frozen=True)
class Setting:
    value: Any
    source: ValueSource
    as_written: str  # as the user wrote it, for messages


def read_setting(flag: Flag, text: str, source: ValueSource, place: str = "") -> Setting:
    """`place` is the variable, or the file and line."""
    shown = shlex.quote(text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "...")
    as_written = f"--{flag.name}={shown}" + (f" (from {place})" if place else "")
    try:
        os.fsencode(text)  # a file's text must fit into an environment too
        return Setting(flag.parse(text), source, as_written)
    except UnicodeEncodeError:
        raise UsageError(f"{as_written} cannot be written in this locale's encoding") from None
    except ValueError as problem:
        raise UsageError(f"{as_written} {problem}") from None


class Settings:
    def __init__(self, typed: Mapping[str, Setting], environment: Mapping[str, str], from_file: Mapping[str, Setting]):
        self._chosen = {
            name: typed.get(name) or _from_environment(flag, environment) or from_file.get(name) or _default(flag)
            for name, flag in FLAGS.items()
        }
        self.warnings: list[str] = []

    def __getitem__(self, name: str) -> Any:
        return self._chosen[name].value

    def as_written(self, name: str) -> str:
        return self._chosen[name].as_written

    def source(self, *names: str) -> ValueSource:
        """The strongest among these options'."""
        return max(self._chosen[name].source for name in names)

    def offer(self, name: str, value: object) -> None:
        """Slurm's value, which holds unless the user gave one."""
        if not self.source(name):
            self._chosen[name] = read_setting(FLAGS[name], str(value), ValueSource.SLURM, "Slurm")

    def choose_between(self, *groups: tuple[str, ...]) -> None:
        """The groups say one thing in different words, so a stronger source's group silences the others."""
        strongest = max(self.source(*group) for group in groups)
        for group in groups:
            if self.source(*group) < strongest:
                self._chosen |= {name: _default(FLAGS[name]) for name in group}

    def refusal(self, name: str, problem: object) -> UsageError:
        return UsageError(f"{self.as_written(name)} {problem}")


def _from_environment(flag: Flag, environment: Mapping[str, str]) -> Setting | None:
    for variable in flag.variables:
        if text := environment.get(variable, "").strip():
            return read_setting(flag, text, ValueSource.ENVIRONMENT, variable)
    return None


def _default(flag: Flag) -> Setting:
    if flag.default is None:
        return Setting(None, ValueSource.DEFAULT, f"--{flag.name}")
    return read_setting(flag, flag.default, ValueSource.DEFAULT)
