"""Tells the controller while this host is busy with a save, so that it orders none that training would wait for."""

from collections.abc import Callable

from rankguard.launcher.snapshots.context import SnapshotContext
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import BACKLOG_SECONDS


async def report_backlog(context: SnapshotContext, backlog: pb.SaveBacklog, is_busy: Callable[[], object]) -> None:
    """It repeats the message for as long as that holds. Quick saves cause none."""
    while True:
        await context.changes.until(is_busy)
        if not await context.changes.within(BACKLOG_SECONDS, lambda: not is_busy()):
            context.controller_client.send(pb.AgentMessage(save_backlog=backlog))
