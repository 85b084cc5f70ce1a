"""Estimates how long this host would take to save on a signal, from its state's size and the speeds it has seen."""

import contextlib
import enum
import os
from functools import partial

from rankguard.launcher.config.options import ShutdownOptions
from rankguard.launcher.snapshots.context import SnapshotContext
from rankguard.launcher.system.background import in_background
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import USUAL_GRACE_SECONDS
from rankguard.state.disk.write_speed import measure_write

_SLOWEST_DISK = 20e6  # bytes a second, for all hosts together; a job that would be in time there needs no trial write
_TELLING_BYTES = 64 << 20  # less says little about a state that is much larger, since fixed costs weigh too much
_TELLING_SHARE = 1 / 8
_SHARE_WORTH_REPORTING = 0.25  # of the grace
_CHANGE_WORTH_REPORTING = 0.1
_SCHEDULERS = {"SLURM_JOB_ID": pb.SaveEstimate.SLURM, "KUBERNETES_SERVICE_HOST": pb.SaveEstimate.KUBERNETES}


class Work(enum.Enum):
    STALL = enum.auto()
    CHECK = enum.auto()
    REPLICATE = enum.auto()
    WRITE = enum.auto()


# Bytes a second, until this job has shown its own. The first is each rank's, and the others are the host's.
_ASSUMED_SPEEDS = {Work.STALL: 2e9, Work.CHECK: 4e9, Work.REPLICATE: 1.3e9, Work.WRITE: 1.2e9}


class SaveEstimator:
    def __init__(self, context: SnapshotContext, shutdown: ShutdownOptions) -> None:
        self._context = context
        self._shutdown = shutdown
        self._size = 0  # of this host's rank files
        self._sizes: dict[int, int] = {}  # by rank, until all have told theirs
        self._measured: dict[Work, tuple[int, float]] = {}  # bytes and seconds
        self._has_tried_disk = False
        self._is_trying_disk = False
        self._has_written = False
        self._reported = pb.SaveEstimate()

    def note_size(self, rank: int, size: int, goes_to_disk: bool = False) -> None:
        """All hosts hear this at the same step, so they try the disk at once, as they would write to it."""
        self._sizes[rank] = size
        if len(self._sizes) < len(self._context.pool.ranks) or not self._shutdown.stop_signals:
            return
        self._size = sum(self._sizes.values())
        self._sizes.clear()
        may_be_late = self._size * self._hosts / _SLOWEST_DISK > self._seconds_worth_reporting
        if may_be_late and not (goes_to_disk or self._has_tried_disk or self._speed(Work.WRITE)):
            self._has_tried_disk = True
            self._is_trying_disk = True
            self._context.tasks.start(self._try_disk())
        self._report()

    def note_work(self, size: int, seconds: dict[Work, float]) -> None:
        """What a snapshot or a checkpoint of that size has taken."""
        self._measured |= {work: (size, taken) for work, taken in seconds.items()}
        self._has_written |= Work.WRITE in seconds
        self._report()

    @property
    def _hosts(self) -> int:
        return len(self._context.placement.membership.slots)

    @property
    def _seconds_worth_reporting(self) -> float:
        return _SHARE_WORTH_REPORTING * min(self._shutdown.save_seconds, USUAL_GRACE_SECONDS)

    async def _try_disk(self) -> None:
        context = self._context
        with contextlib.suppress(OSError):  # a save would report that
            size, seconds = await in_background(partial(measure_write, context.folder.path, self._size, self._hosts))
            if size and not self._speed(Work.WRITE):
                self._measured[Work.WRITE] = (self._size, seconds * self._size / size)
        self._is_trying_disk = False
        self._report()

    def _speed(self, work: Work) -> float:
        """In bytes of the host's state a second, or 0 if that is not known."""
        size, seconds = self._measured.get(work, (0, 0.0))
        is_trial = work is Work.WRITE and self._has_tried_disk
        is_telling = is_trial or size >= min(_TELLING_BYTES, _TELLING_SHARE * self._size)
        return size / seconds if seconds and is_telling else 0.0

    def _seconds(self, work: Work) -> float:
        ranks = len(self._context.pool.ranks) if work is Work.STALL else 1
        return self._size / (self._speed(work) or ranks * _ASSUMED_SPEEDS[work])

    def _report(self) -> None:
        context = self._context
        if self._is_trying_disk or not (self._size and context.controller_client.is_open):
            return
        write = self._seconds(Work.WRITE) * (1 if context.shares_folder else self._hosts)  # else one host writes all
        replicate = self._seconds(Work.REPLICATE) if context.placement.several else 0.0
        seconds = self._seconds(Work.STALL) + self._seconds(Work.CHECK) + max(write, replicate)
        last = self._reported
        if max(seconds, last.seconds) < self._seconds_worth_reporting:
            return
        if abs(seconds - last.seconds) > _CHANGE_WORTH_REPORTING * last.seconds or self._has_written != last.measured:
            self._reported = pb.SaveEstimate(
                seconds=seconds,
                bytes=self._size,
                measured=self._has_written,
                grace_seconds=self._shutdown.save_seconds,
                signal=self._shutdown.stop_signals[-1],
                scheduler=next((kind for name, kind in _SCHEDULERS.items() if name in os.environ), None),
            )
            context.controller_client.send(pb.AgentMessage(save_estimate=self._reported))
