"""How a command finds a job from its log folder: a file with the controller's address, locked while the job lives."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Callable
from pathlib import Path

from rankguard.launcher.output.journal import Journal

_SUFFIX = ".address"


def publish_address(journal: Journal, endpoint: str, authority: Path | None) -> Callable[[], None]:
    """Returns what takes it away again."""
    path = journal.folder / f".{socket.gethostname()}-{os.getpid()}{_SUFFIX}"
    fd = journal.open_log(path)
    with contextlib.suppress(OSError):
        os.ftruncate(fd, 0)
        fcntl.flock(fd, fcntl.LOCK_EX)
    journal.log(fd, endpoint.encode() + b"\n" + os.fsencode(authority or ""))

    def withdraw() -> None:
        with contextlib.suppress(OSError):
            path.unlink()

    return withdraw


def running_jobs(log_dir: Path) -> dict[str, Path | None]:
    """Their controllers' addresses, each with its TLS authority. The port in a file that nobody holds is stale."""
    jobs: dict[str, Path | None] = {}
    for path in sorted(log_dir.glob(f".*{_SUFFIX}")):
        with contextlib.suppress(OSError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                endpoint, whole, authority = os.fsdecode(file.read()).partition("\n")
                jobs |= {endpoint: Path(authority) if authority else None} if whole else {}
    return jobs
