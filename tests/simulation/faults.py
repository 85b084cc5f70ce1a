"""A seed's faults. Each waits for a moment of the job, so that short phases and recoveries get their share."""

import signal

from simulation.model.worker import FrameworkError, fault_of

TRAINING = ("step", "vote", "update", "tail", "snapshot")
RECOVERY = ("stop", "clean", "boot", "ready", "rebuild group", "repair", "resume")
WORKER_MOMENTS = (*TRAINING, *RECOVERY, "finished", "exit")
_ORDERS = ("membership", "resolve_vote", "start", "list_saved", "form", "release", "report_from_memory", "persist")
_WEIGHTS = {
    "kill": 10,
    "device error": 2,
    "sticky device error": 1,
    "link error": 2,
    "bad update": 2,
    "bad loss": 2,
    "launcher killed": 2,
    "power lost": 1,
    "two hosts lost": 1,
    "controller killed": 5,
    "controller lost with its host": 1,
    "stream reset": 2,
    "stream delayed": 3,
    "partition": 1,
}
KINDS = tuple(_WEIGHTS)
_ERRORS = {  # the text of each, and the moments at which it can be raised
    "device error": ("UCEError", ("step", "update", "tail", "resume")),
    "sticky device error": ("uncorrectable ECC error encountered", ("step", "update", "tail", "resume")),
    "link error": ("HCCEError", ("step", "vote", "update", "rebuild group", "repair", "resume")),
}
_BAD_RESULTS = ("bad update", "bad loss")
_ERRORS_OF_A_FAILING_DEVICE = 3  # enough to retire its host


class RandomFaults:
    def __init__(self, job):
        self.last_at = 0.0
        self._job = job
        self._random = job.random
        self._clock = job.clock
        self._device_errors_left = _ERRORS_OF_A_FAILING_DEVICE if self._random.random() < 0.04 else 0  # on rank 0
        self._left = self._device_errors_left + self._random.randint(1, 6)
        self._had_bad_result = False
        self._kind = None
        self._moment = None
        self._countdown = 0  # how often the moment has to come yet
        self._plan_next(is_first=True)

    def note_moment(self, moment, worker=None):
        if moment != self._moment or (self._device_errors_left and worker.rank != 0):
            return
        self._countdown -= 1
        if self._countdown == 0:
            self._moment = None
            self._clock.after(0.004 * self._random.random(), self._inject, self._left, worker)

    def _plan_next(self, is_first=False):
        random = self._random
        config = self._job.config
        if self._device_errors_left:
            self._kind = "device error"
            self._moment = "step"
            self._countdown = 1
            self._clock.after(3.0, self._inject, self._left)
            return
        if self._kind is None or random.random() < 0.8:  # else the same again
            [self._kind] = random.choices(KINDS, _WEIGHTS.values())
        self._moment = self._draw_moment(is_first)
        if self._moment in _ORDERS:
            self._countdown = 1
        elif self._moment in TRAINING:
            steps = config.steps if is_first else 2
            self._countdown = random.randint(1, config.world_size * steps)
        else:
            self._countdown = random.randint(1, config.world_size)
        # In case that moment does not come.
        latest = 3.0 if is_first else random.choice((0.02, 1.0, 3.0, 3.0)) * random.random()
        self._clock.after(latest, self._inject, self._left)

    def _draw_moment(self, is_first):
        if self._kind in _BAD_RESULTS:
            return "step"
        if is_first and self._random.random() < 0.7:
            return self._random.choice(TRAINING)
        if self._kind in _ERRORS:
            return self._random.choice(_ERRORS[self._kind][1])
        return self._random.choice(WORKER_MOMENTS + RECOVERY + _ORDERS)

    def _inject(self, planned_with_left, worker=None):
        if planned_with_left != self._left:  # this fault has occurred already
            return
        self._left -= 1
        self._moment = None
        agents = [agent for agent in self._job.agents.values() if agent.alive]
        workers = [worker for agent in agents for worker in agent.workers.values()]
        if worker not in workers:
            worker = self._random.choice(workers) if workers else None
        if self._kind in ("kill", *_BAD_RESULTS, *_ERRORS):
            occurred = worker and self._inject_in_worker(worker)
        else:
            occurred = agents and self._inject_in_host(worker, agents)
        if occurred:
            self._job.seen[self._kind] += 1
        self.last_at = self._clock.now
        self._device_errors_left = max(self._device_errors_left - 1, 0)
        if self._left:
            self._plan_next()

    def _inject_in_worker(self, worker):
        """Returns whether the fault can occur at this moment."""
        if self._kind in _BAD_RESULTS:
            return self._inject_bad_result(worker)
        if self._kind in _ERRORS:
            return self._inject_error(worker)
        job = self._job
        job.trace("FAULT", f"rank {worker.rank} is killed in {worker.moment}")
        job.seen[f"kill in {worker.moment}"] += 1
        job.checker.note_fault(worker.rank, "exit")
        worker.agent.note_exit(worker, -signal.SIGKILL)
        return True

    def _inject_bad_result(self, worker):
        """At most one in a job, since the controller rolls back or gives up if they repeat."""
        if worker.moment != "step" or worker.memory.commit_index == 0 or self._had_bad_result:
            return False
        self._had_bad_result = True
        commit_index = worker.memory.commit_index + 1
        self._job.trace("FAULT", f"{self._kind} on the way to commit {commit_index}, from rank {worker.rank}")
        if self._kind == "bad update":
            worker.group.bad_update_commit = commit_index
        else:
            self._job.checker.note_fault(worker.rank, "result")
            worker.has_bad_loss = True
        return True

    def _inject_error(self, worker):
        text, moments = _ERRORS[self._kind]
        if worker.moment not in moments or worker.stop.in_doubt:
            return False
        self._job.trace("FAULT", f"{self._kind} on rank {worker.rank} in {worker.moment}")
        self._job.checker.note_fault(worker.rank, fault_of(FrameworkError, text).kind)
        worker.fail(text)
        return True

    def _inject_in_host(self, worker, agents):
        job = self._job
        kind = self._kind
        random = self._random
        agent = worker.agent if worker and random.random() < 0.7 else random.choice(agents)
        if kind.startswith("controller") and not job.controller.alive:
            return False
        if kind.startswith("stream") and not agent.stream:
            return False
        job.trace("FAULT", kind if kind == "controller killed" else f"{kind}: {agent.name}")
        if kind.startswith("controller"):
            job.controller.crash()
            self._clock.after(random.choice((0.2, 2.0)) * random.random(), job.start_controller)
        if kind in ("launcher killed", "power lost", "controller lost with its host"):
            self._lose(agent, quietly=kind != "launcher killed")
        elif kind == "two hosts lost":
            for lost in random.sample(agents, min(len(agents), 2)):
                self._lose(lost, quietly=False)
        elif kind == "stream reset":
            agent.stream.reset()
        elif kind == "stream delayed":
            random.choice((agent.stream.up, agent.stream.down)).stall(self._clock.now + 2 * random.random())
        elif kind == "partition":
            self._partition(agent, until=self._clock.now + random.choice((2.0, 6.0)) * random.random())
        return True

    def _lose(self, agent, quietly):
        agent.end("is lost", quietly)
        if self._random.random() < 0.85:
            self._job.launch_host(self._random.choice((0.5, 4.0)) * self._random.random())

    def _partition(self, agent, until):
        agent.partitioned_until = max(agent.partitioned_until, until)
        if agent.stream:
            agent.stream.stall(until)
        self._clock.at(until, self._job.wake_groups)
