"""Reads a file that a user names, up to a limit on its size."""

from pathlib import Path


def read_file(file: Path, limit: int) -> bytes:
    """Raises ValueError, with a text that follows the file's name in a sentence."""
    try:
        with file.open("rb") as stream:
            data = stream.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if len(data) > limit:
        raise ValueError(f"is over the limit of {limit:,} bytes")
    return data
