"""Simulated time, and the processes that run in it."""

import heapq
import itertools


class SimClock:
    def __init__(self):
        self.now = 0.0
        self._due = []
        self._order = itertools.count()

    def at(self, moment, action, *arguments):
        heapq.heappush(self._due, (moment, next(self._order), action, arguments))

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action, arguments))

    def run(self, until):
        while self._due and self._due[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)
        self.now = until


class SimProcess:
    """Its main thread is a generator, which yields seconds to sleep, or None to wait for a wake-up."""

    def __init__(self, clock, main):
        self.alive = True
        self._clock = clock
        self._main = main
        self._turn = 0  # a wake-up that was meant for an earlier turn is dropped
        self._waiting = False
        clock.after(0, self._go_on, 0)

    def wake(self):
        if self._waiting:
            self._waiting = False
            self._clock.after(0, self._go_on, self._turn)

    def throw(self, error):
        self._go_on(self._turn, error)

    def block_forever(self):
        self._turn += 1
        self._waiting = False

    def _go_on(self, turn, error=None):
        if not self.alive or turn != self._turn:
            return
        self._turn += 1
        self._waiting = False
        seconds = self._main.throw(error) if error else next(self._main, None)
        if seconds is None:
            self._waiting = True
        else:
            self._clock.after(seconds, self._go_on, self._turn)
