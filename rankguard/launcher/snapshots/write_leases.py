"""The files by which the hosts of a job know each other in its folder of checkpoints.

A host publishes only while its lease file is there. Removing it fences a host that no message can reach.
"""

import contextlib
import fcntl
import os
import time
from pathlib import Path

from rankguard.errors import CheckpointError
from rankguard.proto import control_pb2 as pb
from rankguard.proto.membership import is_whole

_PREFIX = ".host-"
_FRESH_SECONDS = 60.0  # a younger one may be about to be locked


class WriteLeases:
    def __init__(self, folder: Path, agent: str) -> None:
        self._folder = folder
        self._path = folder / f"{_PREFIX}{agent}"
        self._fd = self._create()

    def _create(self) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(fd, fcntl.LOCK_EX)
        return fd

    def renew(self, membership: pb.Membership) -> None:
        """After the folder was removed. This host's membership may be old, so it fences nobody."""
        for path in self._folder.glob(f"{_PREFIX}*"):
            with contextlib.suppress(FileNotFoundError):
                self._refuse_other_job(path, membership)
        removed = self._fd
        self._fd = self._create()
        os.close(removed)
        os.pwrite(self._fd, membership.job.encode(), 0)

    @property
    def is_valid(self) -> bool:
        try:
            os.close(os.open(self._path, os.O_RDONLY))  # NFS may answer a stat from its cache, but not an open
        except FileNotFoundError:
            return False
        return True

    def is_replaced(self, membership: pb.Membership) -> bool:
        """Whether a host that this one has not heard of has fenced it. A removed folder takes the lease too."""
        if self.is_valid or not is_whole(membership):
            return False
        for path in set(self._folder.glob(f"{_PREFIX}*")) - self._paths_of(membership):
            with contextlib.suppress(FileNotFoundError):
                if path.read_bytes() == membership.job.encode():
                    return True
        return False

    def enter(self, membership: pb.Membership) -> None:
        """At once when the membership comes: by an old one, this host would fence its own successor."""
        if is_whole(membership):  # as the oldest host's is, and that of each host that has a predecessor
            self._fence_others(membership)
        os.pwrite(self._fd, membership.job.encode(), 0)
        os.fsync(self._fd)

    def check_shared(self, membership: pb.Membership) -> None:
        for slot in membership.slots:
            if not (slot.vacant or (self._folder / f"{_PREFIX}{slot.agent}").exists()):
                raise CheckpointError(
                    f"{self._folder} is not the folder that host {slot.host} sees; all hosts must share it"
                )

    def _fence_others(self, membership: pb.Membership) -> None:
        """Those that had a slot and have lost it. Raises CheckpointError if another job is at work here."""
        assigned = self._paths_of(membership)
        for path in self._folder.glob(f"{_PREFIX}*"):
            with contextlib.suppress(FileNotFoundError):
                if path not in assigned:
                    found = path.stat()
                    self._refuse_other_job(path, membership)
                    if found.st_size or not (_is_held(path) or time.time() - found.st_mtime < _FRESH_SECONDS):
                        path.unlink()

    def _paths_of(self, membership: pb.Membership) -> set[Path]:
        return {self._folder / f"{_PREFIX}{slot.agent}" for slot in membership.slots}

    def _refuse_other_job(self, path: Path, membership: pb.Membership) -> None:
        if path.read_bytes() not in (b"", membership.job.encode()) and _is_held(path):
            raise CheckpointError(f"another job is writing its checkpoints to {self._folder}")

    def release(self, with_empty_folders: bool) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
            if with_empty_folders:
                self._folder.rmdir()
                self._folder.parent.rmdir()


def _is_held(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
