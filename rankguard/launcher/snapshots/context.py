"""What the other modules of this package share."""

import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from rankguard.launcher.config.options import ProtectionOptions
from rankguard.launcher.controller.client import ControllerClient
from rankguard.launcher.controller.placement import HostPlacement
from rankguard.launcher.logs.job_log import JobLog, notice_of
from rankguard.launcher.snapshots.regions import Regions
from rankguard.launcher.snapshots.store import Snapshot, SnapshotStore
from rankguard.launcher.system.asyncio_tasks import AgentTasks
from rankguard.launcher.system.background import Changes
from rankguard.launcher.workers.pool import WorkerPool
from rankguard.proto import control_pb2 as pb
from rankguard.proto.events import Event
from rankguard.state.disk.folder import Folder


@dataclass(frozen=True)
class SnapshotContext:
    protection: ProtectionOptions
    world_size: int
    job_log: JobLog
    placement: HostPlacement
    pool: WorkerPool
    controller_client: ControllerClient
    tasks: AgentTasks
    regions: Regions
    store: SnapshotStore = field(default_factory=SnapshotStore)
    changes: Changes = field(default_factory=Changes)

    @property
    def folder(self) -> Folder:
        """Of the job's checkpoints."""
        named = self.protection.named_folder
        return Folder(named) if named else self.fallback_folder(pb.LOG_FOLDER)

    @property
    def shares_folder(self) -> bool:
        return bool(self.protection.named_folder) or self.placement.membership.one_log_folder

    def fallback_folder(self, destination: "pb.Destination") -> Folder:
        launch = self.placement.membership.job
        if destination == pb.LOG_FOLDER:
            return Folder(self.job_log.folder / "checkpoints" / launch)
        return Folder(Path(tempfile.gettempdir(), f"rankguard_checkpoints_{secrets.token_hex(8)}"))

    def send_save_result(
        self,
        snapshot: Snapshot,
        seconds: float,
        path: str = "",
        error: str = "",
        destination: "pb.Destination" = pb.CHECKPOINT_FOLDER,
    ) -> None:
        result = pb.SaveResult(
            commit_index=snapshot.commit_index, step=snapshot.step, on_disk=bool(path or error), path=path, error=error
        )
        result.stall_seconds = snapshot.stall_seconds
        result.work_seconds = seconds
        result.destination = destination
        self.controller_client.send(pb.AgentMessage(save_result=result))

    def announce(self, event: Event, sentence: str) -> None:
        """To all hosts' logs, if they can be reached."""
        if self.placement.several and self.controller_client.is_open:
            self.controller_client.send(pb.AgentMessage(notice=notice_of(event, sentence)))
        else:
            self.job_log.event(event, sentence)
