"""Fits a restored position to the loop that the script has started, whose length may have changed since the save."""

from rankguard.faults import phrases
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.local_state.reach import StandIn
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.step.cursor import Cursor


def adopt_count(monitor: Monitor, cursor: Cursor, count: int, counts_epochs: bool) -> None:
    """A job that resumes from a checkpoint may ask for more steps or epochs than before, or for fewer."""
    position = cursor.epoch if counts_epochs else cursor.step
    # A script may also count from where it stands, as in job.steps(total - job.step).
    if count in (cursor.count, cursor.stop_at - position):
        return
    had = phrases.count(cursor.count, "epoch" if counts_epochs else "step")
    monitor.advise(f"the loop had {had} when the checkpoint was saved, and now has {count}")
    cursor.stop_at += count - cursor.count
    cursor.count = count
    if position < cursor.stop_at and not cursor.finishing:
        cursor.ended = False


def seek_loader(monitor: Monitor, cursor: Cursor, resumable: ResumableLoader) -> None:
    if cursor.length and resumable.length and cursor.length != resumable.length:
        monitor.advise(f"an epoch had {cursor.length} batches when the state was saved, and now has {resumable.length}")
        cursor.length = resumable.length
    if cursor.ended and not resumable.replays:  # a replay also moves the iterators inside it, which may be used again
        return
    if resumable.replays and resumable.position:
        loader = resumable.loader.iterator if isinstance(resumable.loader, StandIn) else resumable.loader
        monitor.advise(
            f"the loader ({type(loader).__name__}) has no state_dict, so a recovery replays the epoch's "
            "batches to find its place; a map-style dataset, torchdata's StatefulDataLoader or Grain avoids that"
        )
    resumable.seek(cursor.epoch)
