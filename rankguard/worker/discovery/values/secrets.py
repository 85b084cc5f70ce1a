"""Keeps credentials out of what is stored, also when a step copies one, as into a record with the whole config.

A field that does not change is never stored, whatever its name. This is for copies, which are new values.
"""

import os
import re

_NAME = re.compile(r"(token|secret|passw(or)?d|credentials?|api_?key|access_?key|private_?key|auth)(?![a-z])", re.I)
_SHORTEST = 8
_ENVIRONMENT = "$"


class Secrets:
    """Each is stored as the place where the set-up has it."""

    def __init__(self) -> None:
        self._sources: dict[str, str] = {}
        self._values: dict[str, str] = {}
        for name, value in os.environ.items():
            if is_secret(name, value):
                self.add(_ENVIRONMENT + name, value)

    def add(self, source: str, value: str) -> None:
        self._sources.setdefault(value, source)
        self._values[source] = value

    def source_of(self, value: str) -> str | None:
        return self._sources.get(value)

    def value_of(self, source: str) -> str:
        return self._values.get(source, "")


def is_secret(name: object, value: str) -> bool:
    return len(value) >= _SHORTEST and isinstance(name, str) and bool(_NAME.search(name))
