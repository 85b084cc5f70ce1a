"""The range of torch that is tested, and the warning for a version outside it."""

import re
import sys

OLDEST = (2, 11)
NEWEST = (2, 16)  # with all of its patches

_RANGE = f"rankguard is tested with torch {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"
_WARNING = re.compile(rf"torch .* is .*: {_RANGE}")
_RELEASE = re.compile(r"(\d+)\.(\d+)(\.0(?:a|b|rc|\.dev))?")


def installed() -> str:
    """The version that this process has loaded, or would load. Empty if there is no torch."""
    if version := getattr(sys.modules.get("torch"), "__version__", None):
        return str(version)
    from importlib import metadata  # slow to import, and a worker seldom comes here

    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return ""


def warning(version: str) -> str | None:
    """A nightly or NGC build, such as 2.17.0a0+1a2b3c.nv27.1, counts as just before its release."""
    public = version.partition("+")[0]  # a package's metadata may lack the rest
    if not (found := _RELEASE.match(public)):
        return f"torch {public} is of no known release: {_RANGE}" if version else None
    release = (int(found[1]), int(found[2]))
    if release > NEWEST:
        return f"torch {public} is newer than expected: {_RANGE}"
    if release < OLDEST or (release == OLDEST and found[3]):
        return f"torch {public} is older than expected: {_RANGE}"
    return None


def missing_api() -> str:
    return f"this is no mistake of the script: torch {installed()} lacks something that rankguard calls ({_RANGE})"


def is_warning(text: str) -> bool:
    return bool(_WARNING.fullmatch(text))
