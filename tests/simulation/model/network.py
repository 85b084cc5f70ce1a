"""Ordered channels that take simulated time, and the stream between an agent and the controller."""

import math
from functools import partial


class SimChannel:
    """One direction of a stream. Messages are delayed or cut off, but never overtake each other."""

    def __init__(self, job, receive, latency):
        self._clock = job.clock
        self._random = job.random
        self._receive = receive
        self._latency = latency
        self._busy_until = 0.0
        self._cut_at = math.inf

    def send(self, message):
        self._busy_until = max(self._busy_until, self._clock.now + self._latency * self._random.random())
        self._clock.at(self._busy_until, self._arrive, message)

    def stall(self, until):
        self._busy_until = max(self._busy_until, until)

    def cut(self):
        """Returns when it takes effect. Until then, what is under way still arrives."""
        self._cut_at = min(self._cut_at, self._clock.now + self._latency * self._random.random() / 2)
        return self._cut_at

    def _arrive(self, message):
        if self._clock.now < self._cut_at:
            self._receive(message)


class SimStream:
    def __init__(self, job, agent, controller):
        self.agent = agent
        self.up = SimChannel(job, partial(controller.receive, self), job.config.latency)
        self.down = SimChannel(job, partial(agent.receive, self), job.config.latency)
        self._controller = controller
        self._clock = job.clock

    def stall(self, until):
        self.up.stall(until)
        self.down.stall(until)

    def reset(self):
        """Both ends notice, once no partition keeps the news from them."""
        self._clock.at(max(self.up.cut(), self.agent.partitioned_until), self._controller.drop, self)
        self._clock.at(max(self.down.cut(), self.agent.partitioned_until), self.agent.receive, self, None)

    def vanish(self):
        """Neither end is told."""
        self.up.cut()
        self.down.cut()
