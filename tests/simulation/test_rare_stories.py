"""Faults in an order that too few seeds draw. They are scripted, since any new message changes a seed's story."""

import signal
from dataclasses import replace
from random import Random

import pytest
from simulation.job import Job
from simulation.setups import AMPLE_RESTARTS, Setup

TWO_HOSTS = {"hosts": 2, "host_size": 1, "spares": 1, "sharded": False, "steps": 20, "max_restarts": AMPLE_RESTARTS}


class OnlySparesAreLeft:
    """A kill starts a second generation, and a new spare arrives in it.

    The controller and all other hosts are lost when that spare has heard the generation's number, and little else.
    """

    def __init__(self, job):
        self.last_at = 0.0
        self._job, self._strikes = job, {(0, 2): self._kill, (1, 3): self._add_spare}

    def note_moment(self, moment, worker=None):
        if moment == "step" and (
            strike := self._strikes.pop((worker.group.generation, worker.memory.commit_index), None)
        ):
            self.last_at = self._job.clock.now
            self._job.clock.after(0.0001, strike, worker)

    def _kill(self, worker):
        self._job.referee.note_fault(worker.rank, "exit")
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
    setup = replace(Setup.draw(Random(seed), audited=True), **TWO_HOSTS)
    seen = Job(seed, lambda now, who, what: told.append(str(what)), setup, OnlySparesAreLeft).run()
    assert any("has learnt the job from 0 of 2 hosts" in line for line in told)
    assert seen["exit code 0"]
