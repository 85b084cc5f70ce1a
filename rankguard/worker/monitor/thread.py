"""The monitor thread: it beats the heartbeat, takes orders, and after a stop order gets the main thread out."""

import os
import queue
import threading
import time
import traceback
from collections.abc import Callable

from rankguard.proto import control_pb2 as pb
from rankguard.worker.comm.agent_link import AgentLink
from rankguard.worker.frameworks.interface import ProcessGroups
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.monitor.deferred_signals import DeferredSignals
from rankguard.worker.monitor.interrupt import Interrupter
from rankguard.worker.monitor.watchdog import Watchdog, script_stack

# Between two aborts. They come fast at first, when most stops end, and then leave the cores to the others.
_SHORTEST_PAUSE = 0.005
_LONGEST_PAUSE = 0.05
_HAND_OVER_STALL_SECONDS = 15.0

HandOver = Callable[[Callable[[], None]], None]  # it gets a function to call as it gets on


class MonitorThread:
    """Make it in the main thread."""

    def __init__(
        self,
        monitor: Monitor,
        link: AgentLink,
        group: ProcessGroups,
        watchdog: Watchdog,
        signals: DeferredSignals,
        abort: Callable[[bool], None],
        hand_over: HandOver,
    ) -> None:
        self.lock = threading.Lock()  # orders a passed vote against a stop, and a hand-over against the function's end
        self.orders: queue.SimpleQueue[pb.Order] = queue.SimpleQueue()  # for the main thread
        self.stop_seen = threading.Event()
        self.vote_resolved = threading.Event()
        self._page = monitor.page
        self._stop = monitor.stop
        self._link = link
        self._group = group
        self._watchdog = watchdog
        self._signals = signals
        self._abort = abort
        self._hand_over = hand_over
        self._interrupter = Interrupter(lambda: self._stop.should_interrupt(time.monotonic()))
        self._stopped_at = 0.0
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="rankguard-monitor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._link.close()
        self._thread.join()
        self._signals.end()

    def enforce_stop(self) -> None:
        """Aborts collectives and interrupts the main thread, as far as its phase allows. It is called repeatedly."""
        stop = self._stop
        now = time.monotonic()
        with self.lock:
            if not stop.stopping:
                return
            if stop.should_abort(now, self._group.aborts_silently):
                is_first = not stop.aborted
                if is_first and self._group.aborts_silently and stop.should_interrupt(now):
                    self._interrupter.interrupt(force=False)  # it is then raised before the script has a result
                stop.aborted = True
                self._abort(is_first)
            is_stuck = stop.give_up_if_stuck(now, self._group.cannot_be_aborted or not self._group.rejoins)
        if is_stuck:  # a thread of its own, so that the heartbeat goes on while a large state is copied
            threading.Thread(target=self.give_up, name="rankguard-handover", daemon=True).start()
        elif stop.should_interrupt(time.monotonic()):
            self._interrupter.interrupt(force=stop.should_force(now))

    def give_up(self, as_planned: bool = False) -> None:
        """Leaves the state with the agent, and has this process replaced."""
        stack = script_stack()
        has_advanced = threading.Event()
        copying = threading.Thread(
            target=self._hand_over, args=[has_advanced.set], name="rankguard-handover-copy", daemon=True
        )
        copying.start()
        copying.join(_HAND_OVER_STALL_SECONDS)
        while copying.is_alive() and has_advanced.is_set():  # a device that is stuck may not let its memory be read
            has_advanced.clear()
            copying.join(_HAND_OVER_STALL_SECONDS)
        self._link.send(stuck=pb.Stuck(stack=stack, as_planned=as_planned or not self._group.rejoins))

    def _run(self) -> None:
        try:
            while not self._closed:
                self._page.heartbeat += 1
                if order := self._link.receive(self._next_pause()):
                    self._obey(order)
                elif self._stop.stopping:
                    self.enforce_stop()
                else:
                    self._watchdog.observe()
                self._watchdog.check_time_limits()
                self._signals.check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # without its monitor thread a rank cannot be stopped, so let it be replaced

    def _next_pause(self) -> float:
        if not self._stop.stopping:
            return self._watchdog.next_pause()
        return min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, time.monotonic() - self._stopped_at))

    def _obey(self, order: pb.Order) -> None:
        match order.WhichOneof("body"):
            case "stop":
                self._stopped_at = time.monotonic()
                with self.lock:
                    halted = self._stop.note_stop(order, self._stopped_at)
                self._link.send(halted=halted)
                self.orders.put(order)
                self.enforce_stop()
                self.stop_seen.set()
            case "resolve_vote":
                self._stop.resolution = order.resolve_vote
                self.vote_resolved.set()
            case "form":
                self.vote_resolved.clear()
                self._stop.note_form(order)
                self.orders.put(order)
            case "coordinator" if self._stop.stopping or order.generation != self._page.generation:
                pass  # a late answer, which nobody waits for
            case _:
                self.orders.put(order)
