"""The stream between an agent and the controller."""

from functools import partial

from simulation.clock import Pipe


class Line:
    def __init__(self, job, agent, controller):
        self.agent, self._controller, self._clock = agent, controller, job.clock
        self.up = Pipe(job, partial(controller.receive, self), job.setup.latency)
        self.down = Pipe(job, partial(agent.receive, self), job.setup.latency)

    def stall(self, until):
        self.up.stall(until)
        self.down.stall(until)

    def reset(self):
        """Both ends notice, unless a partition keeps the news from them."""
        self._clock.at(max(self.up.cut(), self.agent.apart_until), self._controller.drop, self)
        self._clock.at(max(self.down.cut(), self.agent.apart_until), self.agent.receive, self, None)

    def vanish(self):
        """Neither end is told."""
        self.up.cut()
        self.down.cut()
