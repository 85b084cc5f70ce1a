"""Faults in an order that too few seeds draw. They are scripted, since any new message changes what a seed does."""

import signal
from dataclasses import replace
from random import Random

import pytest
from simulation.config import AMPLE_RESTARTS, SimConfig
from simulation.job import SimJob

TWO_HOSTS = {"hosts": 2, "host_size": 1, "spares": 1, "sharded": False, "steps": 20, "max_restarts": AMPLE_RESTARTS}


class OnlySparesAreLeft:
    """A kill starts a second generation, and a new spare arrives in it.

    The controller and all other hosts are lost when that spare has heard the generation's number, and little else.
    """

    def __init__(self, job):
        self.last_at = 0.0
        self._job = job
        self._script = {(0, 2): self._kill, (1, 3): self._add_spare}  # by generation and commit index

    def note_moment(self, moment, worker=None):
        if moment != "step":
            return
        if action := self._script.pop((worker.group.generation, worker.memory.commit_index), None):
            self.last_at = self._job.clock.now
            self._job.clock.after(0.0001, action, worker)

    def _kill(self, worker):
        self._job.checker.note_fault(worker.rank, "exit")
        worker.agent.note_exit(worker, -signal.SIGKILL)
        for agent in self._job.agents.values():
            if not agent.memory:
                agent.end("is lost, and makes room for a new spare")

    def _add_spare(self, worker):
        earlier = list(self._job.agents.values())
        self._job.launch_host(0.0)
        self._lose_once_it_has_heard(earlier)

    def _lose_once_it_has_heard(self, earlier):
        job = self._job
        if not any(agent.placement.membership.slots for agent in job.agents.values() if agent not in earlier):
            job.clock.after(0.0001, self._lose_once_it_has_heard, earlier)
            return
        job.controller.crash()
        for agent in earlier:
            agent.end("is lost")
        job.clock.after(0.1, job.start_controller)
        job.launch_host(0.5)


@pytest.mark.parametrize("seed", range(8))
def test_only_spares_outlive_the_controller(seed):
    told = []
    config = replace(SimConfig.draw(Random(seed), audited=True), **TWO_HOSTS)
    seen = SimJob(seed, lambda now, who, what: told.append(str(what)), config, OnlySparesAreLeft).run()
    assert any("has learnt the job from 0 of 2 hosts" in line for line in told)
    assert seen["exit code 0"]
