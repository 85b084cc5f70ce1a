"""A job that runs only in its turns. All its processes are stopped between them, so it pays for its own launcher."""

import contextlib
import random
import tempfile
import time
from pathlib import Path

import psutil
from event_log import events_of
from logs import steps_of
from running import failure, start

TURN_SECONDS = 1.0
WARM_UP_STEPS = 100
QUIET_SECONDS = 10


class Job:
    def __init__(self, words, stack):
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._process = stack.enter_context(start([*words, "--steps=10000000"], self._folder))
        stack.callback(self._process.kill)
        self._stopped = []
        self._wait_until(lambda: len(steps_of(self._folder, 0)) > WARM_UP_STEPS)
        self.suspend()

    def turn(self, kill=False):
        """Steps a second."""
        self.resume()
        began = time.monotonic()
        if kill:
            time.sleep(random.uniform(0.1, 0.2))
            random.choice(self._workers()).kill()
        time.sleep(max(0, began + TURN_SECONDS - time.monotonic()))
        ended = time.monotonic()
        self.suspend()
        if self._process.poll() is not None:
            raise failure(self._folder)
        return sum(began < done <= ended for _, done in steps_of(self._folder, 0)) / (ended - began)

    def suspend(self):
        """Parents first, so that none sees a child stand still."""
        while new := [process for process in self._processes() if process not in self._stopped]:
            self._stopped += new
            for process in new:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()

    def resume(self):
        while self._stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._stopped.pop().resume()

    def launcher_share(self):
        """Of one core: every process but the workers."""
        self.resume()
        workers = self._workers()
        others = [process for process in self._processes() if process not in workers]

        def seconds():
            tasks = (task for process in others for task in Path(f"/proc/{process.pid}/task").iterdir())
            return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

        before = seconds()
        time.sleep(QUIET_SECONDS)
        return (seconds() - before) / QUIET_SECONDS

    def events(self, name):
        return events_of(self._folder / "rankguard_logs", name)

    def _workers(self):
        pids = {event["rank"]: event["pid"] for event in self.events("worker_started")}.values()
        return [process for process in self._processes() if pid_in_its_namespace(process) in pids]

    def _processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def _wait_until(self, condition):
        while not condition():
            if self._process.poll() is not None:
                raise failure(self._folder)
            time.sleep(0.1)


def pid_in_its_namespace(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("NSpid:")[2].splitlines()[0].split()[-1])
