"""Simulated time, and ordered channels that take some of it."""

import heapq
import itertools
import math


class Clock:
    def __init__(self):
        self.now = 0.0
        self._due, self._order = [], itertools.count()

    def at(self, moment, action, *arguments):
        heapq.heappush(self._due, (moment, next(self._order), action, arguments))

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action, arguments))

    def run(self, until):
        while self._due and self._due[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)
        self.now = until


class Pipe:
    """One direction of a stream. Messages are delayed or cut off, but never overtake each other."""

    def __init__(self, job, receive, latency):
        self._clock, self._random, self._receive, self._latency = job.clock, job.random, receive, latency
        self._busy_until, self._cut_at = 0.0, math.inf

    def send(self, message):
        self._busy_until = max(self._busy_until, self._clock.now + self._latency * self._random.random())
        self._clock.at(self._busy_until, self._arrive, message)

    def stall(self, until):
        self._busy_until = max(self._busy_until, until)

    def cut(self):
        """Some of what is under way may still arrive."""
        self._cut_at = min(self._cut_at, self._clock.now + self._latency * self._random.random() / 2)
        return self._cut_at

    def _arrive(self, message):
        if self._clock.now < self._cut_at:
            self._receive(message)
