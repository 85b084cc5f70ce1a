"""How a command finds a job from its log folder: a file with the controller's address, locked while the job lives."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from rankguard.launcher.output.journal import Journal

_SUFFIX = ".address"


class AddressFile:
    """It is empty while the launcher has no controller to name."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._path = journal.folder / f".{socket.gethostname()}-{os.getpid()}{_SUFFIX}"
        self._fd = journal.open_log(self._path)
        with contextlib.suppress(OSError):
            os.ftruncate(self._fd, 0)
            fcntl.flock(self._fd, fcntl.LOCK_EX)

    def publish(self, endpoint: str, authority: Path | None) -> None:
        self._journal.log(self._fd, endpoint.encode() + b"\n" + os.fsencode(authority or ""))

    def withdraw(self) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(self._fd, 0)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def running_jobs(log_dir: Path) -> dict[str, Path | None]:
    """Their controllers' addresses, each with its TLS authority."""
    parts = (text.partition("\n") for text in _held_files(log_dir))
    return {endpoint: Path(authority) if authority else None for endpoint, whole, authority in parts if whole}


def has_launcher(log_dir: Path) -> bool:
    return any(True for _ in _held_files(log_dir))


def _held_files(log_dir: Path) -> Iterator[str]:
    """The port in a file that nobody holds is stale."""
    for path in sorted(log_dir.glob(f".*{_SUFFIX}")):
        with contextlib.suppress(OSError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield os.fsdecode(file.read())
