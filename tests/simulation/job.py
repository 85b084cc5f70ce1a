"""One seed's job: its hosts, its controller, its faults and the checker of invariants, on one clock."""

import itertools
from collections import Counter
from random import Random

from simulation.config import SimConfig
from simulation.faults import RandomFaults
from simulation.invariants import ENDS, InvariantChecker, Violation
from simulation.model.agent import SimAgent
from simulation.model.clock import SimClock
from simulation.model.controller import SimController
from simulation.model.group import SimGroup
from simulation.model.snapshots import SimDisk
from simulation.snapshot_invariants import SnapshotChecker

_SECONDS_TO_END = 55.0  # after the last fault; less than the controller takes to call a stall a hang


class SimJob:
    def __init__(self, seed, trace=None, config=None, faults=RandomFaults):
        """`trace` is called with the time, the actor and what it did. A negative seed has more hosts."""
        self.random = Random(seed)
        self.clock = SimClock()
        self.disk = SimDisk()
        self.config = config or SimConfig.draw(self.random, audited=seed % 4 > 0, wide=seed < 0)
        self.seen = Counter()  # for coverage
        self.agents = {}  # by name
        self.ports = itertools.count(1)
        self._trace = trace
        self._groups = {}
        self._group_numbers = {}
        self._hosts_to_come = 0
        self.checker = InvariantChecker(self)
        self.snapshot_checker = SnapshotChecker(self)
        self.faults = faults(self)

    def run(self):
        self.trace("setup", self.config)
        self.start_controller()
        for _ in range(self.config.hosts + self.config.spares):
            self.launch_host(0.2 * self.random.random())
        while self._hosts_to_come or any(agent.alive for agent in self.agents.values()):
            if self.clock.now > self.faults.last_at + _SECONDS_TO_END:
                raise Violation(ENDS, f"it still runs {_SECONDS_TO_END:g} s after the last fault")
            self.clock.run(until=self.clock.now + 0.5)
        return self.seen

    def trace(self, who, what):
        if self._trace:
            self._trace(self.clock.now, who, what)

    def start_controller(self):
        self.trace("core", "starts")
        self.controller = SimController(self)

    def launch_host(self, delay):
        def launch():
            self._hosts_to_come -= 1
            name = f"h{len(self.agents)}"
            self.agents[name] = SimAgent(self, name)

        self._hosts_to_come += 1
        self.clock.after(delay, launch)

    def agent_at(self, endpoint):
        return self.agents[endpoint.address]

    def number_of_group(self, form):
        """Ranks meet only if their orders were cut from ones with the same ports. The store's port stands for those."""
        ports = tuple(peer.port for _, peer in sorted(form.peers.endpoints.items()))
        return self._group_numbers.setdefault(ports, len(self._group_numbers))

    def group_for(self, order):
        number = order.form.store_port
        if number not in self._groups:
            self._groups[number] = SimGroup(self, order.generation)
        return self._groups[number]

    def wake_groups(self):
        for group in self._groups.values():
            group.wake()
