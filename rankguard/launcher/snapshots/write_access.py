"""This host's right to write in the job's folder of checkpoints, which it keeps even if the folder is removed."""

import asyncio
import contextlib
import threading
from functools import partial

from rankguard.errors import CheckpointError
from rankguard.launcher.snapshots.context import SnapshotContext
from rankguard.launcher.snapshots.write_leases import WriteLeases
from rankguard.launcher.system.background import in_background
from rankguard.state.disk.folder import manifest_of
from rankguard.state.disk.lock import FolderLock

_FENCED = "this host is fenced off, since another has taken its ranks"
_CHECK_SECONDS = 1.0
_ANSWER_SECONDS = 2.0  # a folder that hangs must not hold up the job's end


class WriteAccess:
    def __init__(self, context: SnapshotContext, lock: FolderLock | None, multi_host: bool) -> None:
        self._context = context
        self._lock = lock
        self._leases: WriteLeases | None = None  # if other hosts may write here
        self._launches: set[str] = set()  # whose checkpoints this job may rotate
        self._renewing = threading.Lock()
        if multi_host and (folder := context.protection.named_folder):
            self._leases = WriteLeases(folder, context.placement.agent)

    async def open(self) -> None:
        """Once this host has a slot. Raises CheckpointError."""
        context = self._context
        membership = context.placement.membership
        if self._leases:
            await in_background(partial(self._leases.check_shared, membership))
        elif context.placement.several and context.shares_folder:
            self._leases = WriteLeases(context.folder.path, context.placement.agent)
        if self._leases:
            await in_background(partial(self._leases.enter, membership))
        if self._lock:
            self._launches = {membership.job, *await in_background(self._launches_in_folder)}
            context.tasks.start(self._keep_lock())

    def close(self) -> None:
        if self._leases:
            self._leases.release(with_empty_folders=not self._context.protection.named_folder)

    def check(self) -> None:
        """Before each write. Raises OSError, or CheckpointError if the folder is another's now."""
        self._renew_lock()
        if self.is_fenced:
            raise CheckpointError(_FENCED)

    @property
    def is_fenced(self) -> bool:
        return bool(self._leases and not self._leases.is_valid)

    async def check_not_replaced(self) -> None:
        """Raises CheckpointError if the folder shows that the job has gone on without this host."""
        if self._leases:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    if await in_background(partial(self._leases.is_replaced, self._context.placement.membership)):
                        raise CheckpointError(_FENCED)

    async def _keep_lock(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            with contextlib.suppress(OSError, CheckpointError):  # the next write reports it
                await in_background(self._renew_lock)

    def _renew_lock(self) -> None:
        context = self._context
        with self._renewing:
            if not self._lock or self._lock.is_held:
                return
            self._lock.acquire()
            try:
                if self._launches_in_folder() - self._launches:
                    raise CheckpointError(f"another job has written its checkpoints to {context.folder.path}")
                if self._leases and not self._leases.is_valid:
                    self._leases.renew(context.placement.membership)
            except BaseException:
                self._lock.release()
                raise

    def _launches_in_folder(self) -> set[str]:
        return {manifest.launch for path in self._context.folder.checkpoints() if (manifest := manifest_of(path))}
