"""Builds the parts of an agent, and connects them."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import TYPE_CHECKING

from rankguard.launcher.config.options import Options
from rankguard.launcher.controller.address_file import AddressFile
from rankguard.launcher.controller.client import ControllerClient
from rankguard.launcher.controller.failover_record import FailoverRecorder
from rankguard.launcher.controller.placement import HostPlacement
from rankguard.launcher.controller.process import ControllerProcess
from rankguard.launcher.controller.report_batcher import ReportBatcher
from rankguard.launcher.controller.stream import HostLeaving
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.parent_pipe import ParentPipe
from rankguard.launcher.system.asyncio_tasks import AgentTasks
from rankguard.launcher.system.processes import ProcessTree
from rankguard.launcher.system.store_port import StorePort
from rankguard.launcher.workers.jax_coordination import JaxCoordination
from rankguard.launcher.workers.pool import WorkerPool
from rankguard.launcher.workers.spawner import Spawner
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import SIGNALLED
from rankguard.proto.security.keys import derive_keys
from rankguard.proto.security.session import peer_secret
from rankguard.state.disk.lock import FolderLock

if TYPE_CHECKING:
    from rankguard.launcher.snapshots.manager import SnapshotManager


class AgentContext:
    def __init__(
        self,
        options: Options,
        token: str,
        job_log: JobLog,
        parent_pipe: int,
        address_file: AddressFile,
        folder_lock: FolderLock | None,
        on_signal: Callable[[int], None],
        on_gpu_failure: Callable[[str], Coroutine[None, None, None]],
    ) -> None:
        self.options = options  # they gain this host's address and ranks as it joins
        self.job_log = job_log
        self.address_file = address_file
        self._folder_lock = folder_lock
        # The controller's order to end, or the error for which this host leaves without one.
        self.outcome: asyncio.Future[pb.End] = asyncio.get_running_loop().create_future()
        self.prepared = asyncio.Event()  # set once the ranks may start
        self.store_port: StorePort | None = None  # from the first contact with a controller
        self.placement = HostPlacement()
        self.failover_record = FailoverRecorder()
        self.batcher = ReportBatcher(lambda: self.pool.health())
        self.process_tree = ProcessTree()
        self.tasks = AgentTasks(self.fail)
        killed = HostLeaving(SIGNALLED + signal.SIGKILL, "the launcher was killed")
        self.parent_pipe = ParentPipe(parent_pipe, options.shutdown.signals, on_signal, lambda: self.fail(killed))

        spawner = Spawner(options, self.process_tree, job_log)
        keys = derive_keys(token)  # while the fork server imports the framework
        self.peer_secret = peer_secret(keys.peer, options.rendezvous.encrypts_state)
        self.controller_process = ControllerProcess(options, token, keys, self.process_tree, job_log.scheduler_fd)
        self.client = ControllerClient(options, token, keys, job_log, self.controller_process, self.batcher)
        self.pool: WorkerPool = WorkerPool(
            options,
            job_log,
            spawner,
            JaxCoordination(options, self.process_tree, job_log.scheduler_fd, self.tasks),
            self.batcher,
            self.failover_record,
            self.tasks,
            self.process_tree,
            signalled=lambda: self.parent_pipe.first_signal is not None,
            on_snapshot_report=lambda report: self.snapshots.collector.on_report(report),
            on_resumed=lambda: self.snapshots.note_resumed(),
            on_gpu_failure=on_gpu_failure,
        )

    @cached_property
    def snapshots(self) -> "SnapshotManager":
        # It needs numpy, which is slow to load, and a job that saves nothing has no use for it.
        from rankguard.launcher.snapshots.manager import SnapshotManager

        return SnapshotManager(
            self.options,
            self.job_log,
            self.placement,
            self.pool,
            self.client,
            self.tasks,
            self.peer_secret,
            self._folder_lock,
        )

    def fail(self, error: BaseException) -> None:
        """Ends the agent's main loop. Only the first reason counts."""
        if not self.outcome.done():
            self.outcome.set_exception(error)
