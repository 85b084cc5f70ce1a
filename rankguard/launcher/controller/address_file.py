"""How a command finds a job from its log folder: a file with the controller's address, locked while the job lives."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rankguard.launcher.logs.job_log import JobLog

_SUFFIX = ".address"
_EVENTS_SECONDS = 1.0


class AddressFile:
    """It is empty while the launcher has no controller to name."""

    def __init__(self, job_log: JobLog) -> None:
        self._job_log = job_log
        self._path = job_log.folder / f".{socket.gethostname()}-{os.getpid()}{_SUFFIX}"
        self._fd: int | None = None
        if job_log.keeps_logs:
            job_log.disk.change(self._create)

    def publish(self, endpoint: str, authority: Path | None) -> None:
        self._job_log.disk.change(partial(self._set, endpoint.encode() + b"\n" + os.fsencode(authority or "")))

    def withdraw(self) -> None:
        # A command that finds no controller reads the log, which should have the job's end by then.
        self._job_log.disk.change(partial(self._job_log.event_log.wait, _EVENTS_SECONDS))
        self._job_log.disk.change(partial(self._set, b""))

    def remove(self) -> None:
        self._job_log.disk.change(self._path.unlink)

    def _create(self) -> None:
        try:
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        except OSError as error:
            self._job_log.note_failure(error)
        else:
            fcntl.flock(self._fd, fcntl.LOCK_EX)

    def _set(self, text: bytes) -> None:
        if self._fd is not None:
            try:
                os.ftruncate(self._fd, 0)
                os.pwrite(self._fd, text, 0)
            except OSError as error:
                self._job_log.note_failure(error)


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
