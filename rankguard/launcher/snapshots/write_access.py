"""This host's right to write in the job's folder of checkpoints, which it keeps even if the folder is removed."""

import asyncio
import contextlib
import threading
from functools import partial

from rankguard.errors import CheckpointError
from rankguard.launcher.snapshots.context import Site
from rankguard.launcher.snapshots.write_leases import Passes
from rankguard.launcher.system.background import in_background
from rankguard.state.disk.folder import manifest_of
from rankguard.state.disk.lock import FolderLock

_CHECK_SECONDS = 1.0


class WriteAccess:
    def __init__(self, site: Site, lock: FolderLock | None, is_spread: bool) -> None:
        self._site = site
        self._lock = lock
        self._passes: Passes | None = None  # if other hosts may write here
        self._launches: set[str] = set()  # whose checkpoints this job may rotate
        self._renewing = threading.Lock()
        if is_spread and (folder := site.protection.named_folder):
            self._passes = Passes(folder, site.lineup.agent)

    async def open(self) -> None:
        """Once this host has a seat. Raises CheckpointError."""
        site = self._site
        roster = site.lineup.roster
        if self._passes:
            await in_background(partial(self._passes.check_shared, roster))
        elif site.lineup.several and site.shares_folder:
            self._passes = Passes(site.folder.path, site.lineup.agent)
        if self._passes:
            await in_background(partial(self._passes.enter, roster))
        if self._lock:
            self._launches = {roster.job, *await in_background(self._launches_in_folder)}
            site.tasks.start(self._keep_lock())

    def close(self) -> None:
        if self._passes:
            self._passes.hand_back(with_empty_folders=not self._site.protection.named_folder)

    def check(self) -> None:
        """Before each write. Raises OSError, or CheckpointError if the folder is another's now."""
        self._renew_lock()
        if self.is_fenced:
            raise CheckpointError("this host is fenced off, since another has taken its ranks")

    @property
    def is_fenced(self) -> bool:
        return bool(self._passes and not self._passes.is_valid)

    async def _keep_lock(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            with contextlib.suppress(OSError, CheckpointError):  # the next write reports it
                await in_background(self._renew_lock)

    def _renew_lock(self) -> None:
        site = self._site
        with self._renewing:
            if not self._lock or self._lock.is_held:
                return
            self._lock.acquire()
            try:
                if self._launches_in_folder() - self._launches:
                    raise CheckpointError(f"another job has written its checkpoints to {site.folder.path}")
                if self._passes and not self._passes.is_valid:
                    self._passes.renew(site.lineup.roster)
            except BaseException:
                self._lock.release()
                raise

    def _launches_in_folder(self) -> set[str]:
        return {manifest.launch for path in self._site.folder.checkpoints() if (manifest := manifest_of(path))}
