"""Goodput: the share of the time since training began that went into steps which still count."""

from rankguard.proto import control_pb2 as pb


class Goodput:
    def __init__(self) -> None:
        self.steps = 0  # of this launch, that still count
        self.known = True  # not if the job has lost work that it cannot count
        self._began: float | None = None
        self._ended: float | None = None
        self._running_since: float | None = None
        self._useful = 0.0  # seconds, up to `_running_since`

    @property
    def has_begun(self) -> bool:
        return self._began is not None

    @property
    def step_seconds(self) -> float:
        return self._useful / self.steps if self.steps else 0.0

    def resume(self, now: float, steps_lost: int = 0) -> None:
        if self._began is None:
            self._began = now
        self._running_since = now
        steps_lost = min(steps_lost, self.steps)
        self._useful -= steps_lost * self.step_seconds
        self.steps -= steps_lost

    def discard(self, seconds: float) -> None:
        """That much of the useful time is spent again."""
        self._useful = max(0.0, self._useful - seconds)

    def halt(self, now: float) -> None:
        self._useful = self._useful_at(now)
        self._running_since = None

    def finish(self, now: float) -> None:
        self.halt(now)
        if self._ended is None:
            self._ended = now

    def elapsed(self, now: float) -> float:
        return 0.0 if self._began is None else now - self._began

    def share_so_far(self, now: float) -> float | None:
        if not self.known:
            return None
        if not (elapsed := self.elapsed(now)):
            return 1.0
        return min(max(self._useful_at(now) / elapsed, 0.0), 1.0)

    def final_share(self, now: float) -> float | None:
        """It stops the clock, and leaves out the time since `finish`."""
        if not (self.has_begun and self.known):
            return None
        self.finish(now)
        assert self._ended is not None
        elapsed = self.elapsed(self._ended)
        return self._useful / elapsed if elapsed else 1.0

    def write(self, counters: pb.Counters, now: float) -> None:
        if self.has_begun:
            counters.elapsed_seconds = self.elapsed(now)
            counters.running = self._running_since is not None
            counters.useful_seconds = self._useful_at(now)
        counters.counted_steps = self.steps
        counters.losses_unknown = not self.known

    def read(self, counters: pb.Counters, written_at: float) -> None:
        self._began = written_at - counters.elapsed_seconds if counters.HasField("elapsed_seconds") else None
        self._running_since = written_at if counters.running else None
        self._useful = counters.useful_seconds
        self.steps = counters.counted_steps
        self.known = not counters.losses_unknown

    def _useful_at(self, now: float) -> float:
        if self._running_since is None:
            return self._useful
        return self._useful + (now - self._running_since)
