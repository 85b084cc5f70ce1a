"""What all parts of saving work with."""

import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from rankguard.launcher.config.protection import Protection
from rankguard.launcher.controller.client import Uplink
from rankguard.launcher.controller.placement import Lineup
from rankguard.launcher.logs.job_log import Journal, notice_of
from rankguard.launcher.snapshots.regions import Regions
from rankguard.launcher.snapshots.store import Shelf, Snapshot
from rankguard.launcher.system.background import Changes
from rankguard.launcher.system.tasks import Tasks
from rankguard.launcher.workers.pool import Crew
from rankguard.proto import control_pb2 as pb
from rankguard.state.disk.folder import Folder


@dataclass(frozen=True)
class Site:
    protection: Protection
    world_size: int
    journal: Journal
    lineup: Lineup
    crew: Crew
    uplink: Uplink
    tasks: Tasks
    regions: Regions
    shelf: Shelf = field(default_factory=Shelf)
    changes: Changes = field(default_factory=Changes)

    @property
    def folder(self) -> Folder:
        """Of the job's checkpoints."""
        named = self.protection.named_folder
        return Folder(named) if named else self.fallback_folder(pb.LOG_FOLDER)

    @property
    def shares_folder(self) -> bool:
        return bool(self.protection.named_folder) or self.lineup.roster.one_log_folder

    def fallback_folder(self, destination: "pb.Destination") -> Folder:
        launch = self.lineup.roster.job
        if destination == pb.LOG_FOLDER:
            return Folder(self.journal.folder / "checkpoints" / launch)
        return Folder(Path(tempfile.gettempdir(), f"rankguard_checkpoints_{secrets.token_hex(8)}"))

    def tell_stored(
        self,
        snapshot: Snapshot,
        seconds: float,
        path: str = "",
        error: str = "",
        destination: "pb.Destination" = pb.CHECKPOINT_FOLDER,
    ) -> None:
        stored = pb.Stored(mark=snapshot.mark, step=snapshot.step, on_disk=bool(path or error), path=path, error=error)
        stored.stall_seconds = snapshot.stall_seconds
        stored.work_seconds = seconds
        stored.destination = destination
        self.uplink.send(pb.AgentMessage(stored=stored))

    def announce(self, event: str, sentence: str, **fields: object) -> None:
        """To all hosts' logs, if they can be reached."""
        if self.lineup.several and self.uplink.is_open:
            self.uplink.send(pb.AgentMessage(notice=notice_of(event, sentence, **fields)))
        else:
            self.journal.event(event, sentence, **fields)
