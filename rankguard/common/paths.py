"""Refuses a URL where a user should have given a path."""

import os
import re

from rankguard.errors import UsageError

# pathlib and os.path.normpath fold s3://bucket to s3:/bucket, which only the start of a path can tell from a name.
_URL = re.compile(r"\w://|^\s*[A-Za-z][A-Za-z0-9+.:-]+:/")


class UrlError(UsageError, ValueError):
    """A URL was given for a file or a folder."""


def refuse_url(path: str | os.PathLike[str], subject: str = "") -> None:
    """Call it before the path is made absolute. `subject` begins the message, and names the option and its value."""
    text = os.fspath(path)
    if not _URL.search(text):
        return
    if text.strip().lower().startswith("file:/"):
        advice = "give the path without file://"
    else:
        advice = "mount the storage and give its path, or use a local path and copy the files yourself"
    if "://" not in text:
        advice += " (for a local folder whose name ends in a colon, give its absolute path)"
    raise UrlError(f"{subject} is a URL, and rankguard reads and writes only the file system; {advice}".lstrip())
