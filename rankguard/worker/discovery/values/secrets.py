"""Keeps credentials out of what is stored, also when a step copies one, as into a record with the whole config.

A field that does not change is never stored, whatever its name. This is for copies, which are new values.
"""

import os
import re

_NAME = re.compile(r"(token|secret|passw(or)?d|credentials?|api_?key|access_?key|private_?key|auth)(?![a-z])", re.I)
# These also name harmless settings, as in metric_key="val_loss", so the value has to look random too.
_VAGUE_NAME = re.compile(r"(key|(?<![a-z])pat|pass|dsn|webhook|cookie|authorization)(?![a-z])", re.I)
_RANDOM_TEXT = re.compile(r"(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{12}")
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
_SHORTEST = 8
_ENVIRONMENT = "$"


class Secrets:
    """Each is stored as its source: the path or the environment variable at which the set-up has it."""

    def __init__(self) -> None:
        self._sources: dict[str, str] = {}
        self._values = {_ENVIRONMENT + name: value for name, value in os.environ.items()}
        self._pattern: re.Pattern[str] | None = None
        for name, value in os.environ.items():
            if is_secret(name, value):
                self._sources.setdefault(value, _ENVIRONMENT + name)

    def add(self, source: str, value: str) -> None:
        """The first value at a path is the set-up's. A later one may be a step's, which no other attempt has."""
        if source not in self._values:
            self._values[source] = value
            self._sources.setdefault(value, source)
            self._pattern = None

    def in_environment(self, key: object, value: object) -> str | None:
        """The source of an item that was copied from the environment, whatever its name."""
        if type(key) is not str or type(value) is not str or len(value) < _SHORTEST:
            return None
        return _ENVIRONMENT + key if self._values.get(_ENVIRONMENT + key) == value else None

    def split(self, text: str) -> list[str] | None:
        """Its harmless pieces and the sources of its secrets, in turn. None if it has no secret."""
        if len(text) < _SHORTEST or not self._sources:
            return None
        if self._pattern is None:
            longest_first = sorted(self._sources, key=len, reverse=True)
            self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        pieces = self._pattern.split(text)
        pieces[1::2] = [self._sources[secret] for secret in pieces[1::2]]
        return pieces if len(pieces) > 1 else None

    def join(self, pieces: list[str]) -> str:
        """A secret that this launch lacks is left out."""
        return "".join(self._values.get(piece, "") if index % 2 else piece for index, piece in enumerate(pieces))


def is_secret(name: object, value: str) -> bool:
    if len(value) < _SHORTEST or not isinstance(name, str):
        return False
    if _NAME.search(name) or _URL_WITH_PASSWORD.search(value):
        return True
    return bool(_VAGUE_NAME.search(name) and _RANDOM_TEXT.search(value))
