"""A path says where a value is: `tokens`, `meter.sum`, `history['val']`, `fit:best` or `__main__:SEEN`.

Before a colon stands the function or the module that has the variable, unless that is the resilient function.
"""

import re
from collections.abc import Iterable

POSITION = "@"  # ends the path of a loader's position, since its attributes have entries of their own
ATTRIBUTES = ".__dict__"  # ends the path of a container's attributes
_SEPARATOR = re.compile(r"[.\[#@]")


def split_path(path: str) -> tuple[str, str]:
    """The prefix of a path's variable, and the variable's name."""
    prefix, colon, rest = path.partition("[")[0].rpartition(":")
    return prefix + colon, _SEPARATOR.split(rest, maxsplit=1)[0]


def root_of(path: str) -> str:
    return "".join(split_path(path))


def shown(path: str) -> str:
    """A path as messages have it. It stops before the first key, which may be data."""
    return path.partition("[")[0].rpartition(":")[2].partition("#")[0].partition("@")[0].removesuffix(ATTRIBUTES)


def prefixes_of(paths: Iterable[str]) -> set[str]:
    """The paths of all that these lie under."""
    return {path[: match.start()] for path in paths for match in _SEPARATOR.finditer(path)}


def is_under(path: str, ancestor: str) -> bool:
    return path == ancestor or (path.startswith(ancestor) and bool(_SEPARATOR.match(path, len(ancestor))))
