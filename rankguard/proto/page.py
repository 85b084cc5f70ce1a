"""The status page: shared memory that a worker writes with plain stores and its agent reads.

It outlives the worker, so it also tells where a killed rank was.
"""

import ctypes
import mmap
import os
from typing import Self

from rankguard.proto import control_pb2 as pb

_RING_STEPS = 8192


class _StepRecord(ctypes.Structure):
    _fields_ = (("step", ctypes.c_int64), ("seconds", ctypes.c_double), ("value", ctypes.c_double))


class Page(ctypes.Structure):
    """The fields mean what they do in the Health and Halted messages. `claimed` is for `seat.claim`."""

    _fields_ = (
        ("generation", ctypes.c_int64),
        ("mark", ctypes.c_int64),
        ("passed", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("phase", ctypes.c_int64),
        ("ballot", ctypes.c_int64),
        ("collectives", ctypes.c_int64),
        ("waiting_in", ctypes.c_int64),
        ("beat", ctypes.c_int64),
        ("claimed", ctypes.c_int64),
        ("recorded", ctypes.c_int64),
        ("ring", _StepRecord * _RING_STEPS),
    )

    @classmethod
    def mapped(cls, fd: int) -> Self:
        os.ftruncate(fd, ctypes.sizeof(cls))
        return cls.from_buffer(mmap.mmap(fd, ctypes.sizeof(cls)))

    def record_step(self, step: int, seconds: float, value: float) -> None:
        self.ring[self.recorded % _RING_STEPS] = (step, seconds, value)
        self.recorded += 1

    def health(self, rank: int, since: int) -> tuple[pb.Health, int]:
        """The rank's health with the steps recorded from `since` on, and the `since` for the next call."""
        recorded = self.recorded
        records = (self.ring[i % _RING_STEPS] for i in range(max(since, recorded - _RING_STEPS), recorded))
        health = pb.Health(
            rank=rank,
            generation=self.generation,
            mark=self.mark,
            step=self.step,
            phase=self.phase,
            ballot=self.ballot,
            collectives=self.collectives,
            waiting_in=self.waiting_in,
            beat=self.beat,
            steps=[pb.StepReport(step=r.step, seconds=r.seconds, value=r.value) for r in records],
        )
        return health, recorded
