"""The status page: shared memory that a worker writes with plain stores and its agent reads.

It outlives the worker, so it also tells where a killed rank was.
"""

import ctypes
import mmap
import os
from typing import Self

from rankguard.common.mapping import map_at
from rankguard.proto import control_pb2 as pb

_RING_STEPS = 8192
_ACTIONS = (pb.SNAPSHOT, pb.SAVE, pb.PAUSE, pb.PAUSE_BEFORE_END)


class _StepRecord(ctypes.Structure):
    _fields_ = (("step", ctypes.c_int64), ("seconds", ctypes.c_double), ("value", ctypes.c_double))


class StatusPage(ctypes.Structure):
    """Fields with no comment mean what they do in the Health and Halted messages."""

    _fields_ = (
        ("generation", ctypes.c_int64),
        ("commit_index", ctypes.c_int64),
        ("passed", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("phase", ctypes.c_int64),
        ("vote_kind", ctypes.c_int64),
        ("collectives", ctypes.c_int64),
        ("waiting_in", ctypes.c_int64),
        ("heartbeat", ctypes.c_int64),
        ("phase_changes", ctypes.c_int64),
        ("declared_timeout", ctypes.c_int64),
        ("warm_steps", ctypes.c_int64),
        ("before_update", ctypes.c_int64),
        ("samples", ctypes.c_int64),
        ("working_samples", ctypes.c_int64),
        ("progressed_at", ctypes.c_double),  # on the monotonic clock: when the phase last changed
        ("claimed", ctypes.c_int64),  # a process of this rank has called a resilient function
        ("stop_requested", ctypes.c_int64),  # the launcher has had a signal to save and stop
        ("terminating", ctypes.c_int64),  # the agent is ending this process
        ("debugged_process", ctypes.c_int64),  # the one of this rank's that is stopped in a debugger, or 0
        ("limits_held_until", ctypes.c_double),  # on the monotonic clock; some rank is stopped in a debugger
        # Two counts for each of _ACTIONS. The agent writes one and the worker the other, so they need no lock.
        ("action_requests", ctypes.c_int64 * len(_ACTIONS)),
        ("actions_taken", ctypes.c_int64 * len(_ACTIONS)),
        ("recorded", ctypes.c_int64),  # how many steps have gone into the ring
        ("ring", _StepRecord * _RING_STEPS),
    )

    @classmethod
    def mapped(cls, fd: int) -> Self:
        os.ftruncate(fd, ctypes.sizeof(cls))
        return cls.from_buffer(mmap.mmap(fd, ctypes.sizeof(cls)))

    @classmethod
    def unshared(cls) -> Self:
        """For a process that has no rank yet."""
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))

    def share(self, fd: int) -> None:
        """Makes a page from `unshared` show that file, with the file's contents."""
        map_at(ctypes.addressof(self), ctypes.sizeof(self), fd)

    def request_actions(self, actions: int) -> None:
        """For the agent. `actions` has bits of StepAction."""
        for index, action in enumerate(_ACTIONS):
            if actions & action:
                self.action_requests[index] += 1

    def take_actions(self) -> int:
        """For the worker: the bits that were requested since the last call."""
        requested = self.action_requests[:]
        taken = self.actions_taken[:]
        if requested == taken:
            return 0
        self.actions_taken[:] = requested
        return sum(action for action, new, old in zip(_ACTIONS, requested, taken, strict=True) if new != old)

    def forget_action(self, action: "pb.StepAction") -> None:
        """For the worker, which has just done that anyway."""
        index = _ACTIONS.index(action)
        self.actions_taken[index] = self.action_requests[index]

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
            commit_index=self.commit_index,
            step=self.step,
            phase=self.phase,
            vote_kind=self.vote_kind,
            collectives=self.collectives,
            waiting_in=self.waiting_in,
            heartbeat=self.heartbeat,
            phase_changes=self.phase_changes,
            declared_timeout=self.declared_timeout,
            warm_steps=self.warm_steps,
            before_update=bool(self.before_update),
            samples=self.samples,
            working_samples=self.working_samples,
            steps=[pb.StepReport(step=r.step, seconds=r.seconds, value=r.value) for r in records],
        )
        return health, recorded
