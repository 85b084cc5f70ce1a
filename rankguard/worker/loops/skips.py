"""The steps that --skip_steps leaves out, and what the log says of them."""

from rankguard.worker.monitor.base import Monitor

_AS_BEFORE = "earlier steps stay trained or skipped, as they were"


class SkippedSteps:
    def __init__(self, monitor: Monitor) -> None:
        self.first_step = 0  # the number that the flag has for the job's step 0
        self._monitor = monitor
        self._ranges = [range(steps.start, steps.stop) for steps in monitor.schedule.skip_steps]
        self._announced: set[range] = set()

    def skips(self, step: int) -> bool:
        step += self.first_step
        for steps in self._ranges:
            if step in steps:
                if steps not in self._announced:
                    self._announced.add(steps)
                    last = steps[-1]
                    self._warn(steps, f"skips step {step}" if step == last else f"skips steps {step} to {last}")
                return True
        return False

    def note_resumption(self, step: int) -> None:
        step += self.first_step
        for steps in self._ranges:
            if steps.start < step:
                self._warn(steps, f"changes nothing before step {step}, where the job resumes: {_AS_BEFORE}")

    def note_end(self, step: int) -> None:
        step += self.first_step
        for steps in self._ranges:
            if steps.stop > step:
                self._warn(steps, f"skipped nothing from step {max(step, steps.start)} on: the job ended before it")

    def _warn(self, steps: range, text: str) -> None:
        if self._monitor.rank == 0:
            self._monitor.advise(f"--skip_steps={steps.start}:{steps.stop} {text}")
