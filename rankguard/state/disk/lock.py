"""The lock that keeps a second job out of a folder of checkpoints."""

import fcntl
import os
import time
from pathlib import Path

from rankguard.errors import CheckpointError

_WAIT_SECONDS = 3.0  # a job that was just killed may still be cleaning up
_POLL_SECONDS = 0.05


class FolderLock:
    """Held by this process and those that it forks. The hosts of one job share it."""

    def __init__(self, folder: Path, shared: bool) -> None:
        self._path = folder / ".lock"
        self._mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        self._fd: int | None = None

    @property
    def is_held(self) -> bool:
        """False once the folder, or the lock's file, has been removed or replaced."""
        try:
            return self._fd is not None and os.path.samestat(os.fstat(self._fd), self._path.stat())
        except OSError:
            return False

    def acquire(self) -> None:
        """Makes the folder if it is not there. Raises OSError, or CheckpointError if another job has the lock."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._wait_for(fd)
        except BaseException:
            os.close(fd)
            raise
        self.release()
        self._fd = fd

    def release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _wait_for(self, fd: int) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while True:
            try:
                fcntl.flock(fd, self._mode | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise CheckpointError(f"another job is writing its checkpoints to {self._path.parent}") from None
                time.sleep(_POLL_SECONDS)
