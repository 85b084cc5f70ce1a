"""What the trainer raises."""

import difflib
from collections.abc import Iterable

from rankguard.errors import UsageError

_LISTED = 12


class ConfigError(UsageError, ValueError):
    """The config, an option or the checkpoint to start from cannot be used."""


class TrainingError(Exception):
    """Display, validation or saving has failed on rank 0."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about a name that is not valid."""
    by_folded = {known.casefold(): known for known in valid}
    close = difflib.get_close_matches(name.casefold()[:60], by_folded, n=1)
    return f"did you mean {by_folded[close[0]]!r}?" if close else f"there are: {listed(by_folded.values()) or 'none'}"


def listed(names: Iterable[str], limit: int = _LISTED) -> str:
    names = list(names)
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown
