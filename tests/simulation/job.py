"""One seed's job: its hosts, controller, faults and referee, on one clock."""

import itertools
from collections import Counter
from random import Random

from simulation.agent import Agent
from simulation.clock import Clock
from simulation.controller import Controller
from simulation.faults import Faults
from simulation.group import Group
from simulation.referee import ENDS, Referee, Violation
from simulation.setups import Setup
from simulation.vault import Disk

_SECONDS_TO_END = 55.0  # after the last fault; less than the core takes to call a stall a hang


class Job:
    def __init__(self, seed, trace=None, setup=None, faults=Faults):
        """`trace` is called with the time, the actor and what it did."""
        self.random, self.clock, self.disk = Random(seed), Clock(), Disk()
        self.setup = setup or Setup.draw(self.random, audited=seed % 4 > 0)
        self.trace = (lambda who, what: trace(self.clock.now, who, what)) if trace else lambda who, what: None
        self.seen = Counter()  # for coverage
        self.agents, self.ports = {}, itertools.count(1)
        self._groups, self._hosts_to_come = {}, 0
        self.referee, self.faults = Referee(self), faults(self)

    def run(self):
        self.trace("setup", self.setup)
        self.start_controller()
        for _ in range(self.setup.hosts + self.setup.spares):
            self.launch_host(0.2 * self.random.random())
        while self._hosts_to_come or any(agent.alive for agent in self.agents.values()):
            if self.clock.now > self.faults.last_at + _SECONDS_TO_END:
                raise Violation(ENDS, f"it still runs {_SECONDS_TO_END:g} s after the last fault")
            self.clock.run(until=self.clock.now + 0.5)
        return self.seen

    def start_controller(self):
        self.trace("core", "starts")
        self.controller = Controller(self)

    def launch_host(self, delay):
        def launch():
            self._hosts_to_come -= 1
            name = f"h{len(self.agents)}"
            self.agents[name] = Agent(self, name)

        self._hosts_to_come += 1
        self.clock.after(delay, launch)

    def agent_at(self, endpoint):
        return self.agents[endpoint.address]

    def group_for(self, order):
        """Ranks meet only if they were given the same ports."""
        ports = tuple(peer.port for peer in order.form.peers)
        if ports not in self._groups:
            self._groups[ports] = Group(self, order.generation)
        return self._groups[ports]

    def wake_groups(self):
        for group in self._groups.values():
            group.wake()
