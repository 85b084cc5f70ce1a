"""Watches the main thread for the controller's detection of hangs and stragglers, and reports overrun time limits."""

import random
import sys
import threading
import time
import traceback
from pathlib import Path

from rankguard.faults.classify import PACKAGE_PATH
from rankguard.faults.kinds import IN_ERROR_HANDLER, FaultKind
from rankguard.proto import control_pb2 as pb
from rankguard.worker.comm.agent_link import AgentLink
from rankguard.worker.frameworks.interface import ProcessGroups
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.monitor.time_limits import TimeLimits
from rankguard.worker.phases import OnStop
from rankguard.worker.system.stacks import main_frame

_MEAN_SAMPLE_SECONDS = 0.03
_COLLECTIVE_CHECK_SECONDS = 0.25
_IN_A_STEP = (pb.LOAD, pb.STEP, pb.UPDATE, pb.TAIL)


class Watchdog:
    """Make it in the main thread, and use it from the monitor thread."""

    def __init__(self, monitor: Monitor, link: AgentLink, group: ProcessGroups, limits: TimeLimits) -> None:
        self._monitor = monitor
        self._page = monitor.page
        self._link = link
        self._group = group
        self._limits = limits
        self._main_thread_stat = Path(f"/proc/self/task/{threading.get_native_id()}/stat")
        self._jitter = random.Random()  # or the samples could keep time with the steps
        self._collectives_checked_at = 0.0

    def next_pause(self) -> float:
        return self._jitter.uniform(0.5, 1.5) * _MEAN_SAMPLE_SECONDS

    def observe(self) -> None:
        self._sample_work()
        if time.monotonic() - self._collectives_checked_at >= _COLLECTIVE_CHECK_SECONDS:
            self._collectives_checked_at = time.monotonic()
            self._check_collectives()

    def check_time_limits(self) -> None:
        if self._monitor.stop.stopping and self._is_in_function():
            return
        for message in self._limits.new_overruns(lambda: self._page.phase == pb.VOTE or self._may_wait_for_peers()):
            stack = script_stack()
            fault = pb.Fault(kind=FaultKind.HANG, step=self._page.step, message=message, details=stack, sticky=True)
            self._link.send(fault=fault)

    def _sample_work(self) -> None:
        """All ranks take equally long over a step, so a straggler shows only in that it waits less."""
        page = self._page
        if page.phase == pb.VOTE and page.vote_kind in (pb.APPLY_STEP, pb.SKIP_STEP):
            page.samples += 1
        elif page.phase in _IN_A_STEP and not page.declared_timeout:
            page.samples += 1
            # A backward pass both computes and waits. The kernel knows which.
            if not (self._may_wait_for_peers() and self._main_thread_sleeps()):
                page.working_samples += 1

    def _check_collectives(self) -> None:
        monitor = self._monitor
        is_in_loop = self._page.warm_steps >= 0  # one that has left it may still show its tail
        if self._page.phase in (pb.STEP, pb.WORK) or (is_in_loop and self._page.phase in _IN_A_STEP):
            if monitor.in_object_collective:
                self._page.waiting_in = 1  # the framework does not count these, so it stands as the first
            else:
                self._page.waiting_in = self._group.awaited(main_frame(), monitor.collectives_before_step)
        elif not is_in_loop:
            self._page.waiting_in = IN_ERROR_HANDLER if _main_thread_handles_exception() else 0
        if self._is_in_function() and (failure := self._group.silent_failure()):
            stack = f"Traceback (most recent call last):\n{script_stack()}"
            fault = pb.Fault(kind=FaultKind.COMMUNICATION, step=self._page.step, message=failure, details=stack)
            self._link.send(fault=fault)

    def _is_in_function(self) -> bool:
        return self._monitor.phases.on_stop is not OnStop.NOTHING

    def _may_wait_for_peers(self) -> bool:
        return self._monitor.in_object_collective or self._group.waits_for_peers(main_frame())

    def _main_thread_sleeps(self) -> bool:
        _, _, after_name = self._main_thread_stat.read_bytes().rpartition(b") ")
        return after_name.startswith(b"S")


def _main_thread_handles_exception() -> bool:
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    return handled not in (None, (None, None, None))  # a tuple before Python 3.12


def script_stack() -> str:
    """The script's part of the main thread's stack."""
    frames = traceback.extract_stack(main_frame())
    return "".join(traceback.format_list([f for f in frames if not f.filename.startswith((PACKAGE_PATH, "<"))]))
