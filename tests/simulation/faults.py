"""A seed's faults. Each waits for a moment of the job, so that short phases and recoveries are struck as well."""

import signal

from rankguard.faults.classify import from_exception

TRAINING = ("step", "gate", "update", "tail", "snapshot")
RECOVERY = ("stop", "clean", "boot", "ready", "rebuild group", "repair", "resume")
PHASES = (*TRAINING, *RECOVERY, "finished", "exit")
_ORDERS = ("membership", "resolve_vote", "start", "list_saved", "form", "release", "report_from_memory", "persist")
_WEIGHTS = {
    "kill": 10,
    "device error": 2,
    "sticky device error": 1,
    "link error": 2,
    "bad update": 2,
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
_ERRORS = {
    "device error": ("UCEError", ("step", "update", "tail", "resume")),
    "sticky device error": ("uncorrectable ECC error encountered", ("step", "update", "tail", "resume")),
    "link error": ("HCCEError", ("step", "gate", "rebuild group", "repair", "resume")),
}
_FAULTS = {kind: from_exception(RuntimeError(text)) for kind, (text, _) in _ERRORS.items()}


class Faults:
    def __init__(self, job):
        self.last_at = 0.0
        self._job, self._random, self._clock = job, job.random, job.clock
        self._worn = 3 * (self._random.random() < 0.04)  # device errors to come on rank 0, enough to retire its host
        self._left, self._poisoned = self._worn + self._random.randint(1, 6), False
        self._kind = self._moment = None
        self._chances = 0
        self._arm(first=True)

    def note_moment(self, moment, worker=None):
        if moment == self._moment and not (self._worn and worker.rank):
            self._chances -= 1
            if not self._chances:
                self._moment = None
                self._clock.after(0.004 * self._random.random(), self._strike, self._left, worker)

    def _arm(self, first=False):
        random, size = self._random, self._job.setup.world_size
        if self._worn:
            self._kind, self._moment, self._chances = "device error", "step", 1
            self._clock.after(3.0, self._strike, self._left)
            return
        if self._kind is None or random.random() < 0.8:  # else the same again
            self._kind = random.choices(KINDS, _WEIGHTS.values())[0]
        moments = _ERRORS[self._kind][1] if self._kind in _ERRORS else PHASES + RECOVERY + _ORDERS
        self._moment = random.choice(TRAINING if first and random.random() < 0.7 else moments)
        if self._kind == "bad update":
            self._moment = "step"
        turns = size * (self._job.setup.steps if first else 2) if self._moment in TRAINING else size
        self._chances = 1 if self._moment in _ORDERS else random.randint(1, turns)
        # In case that moment does not come.
        hang_timeouts = 3.0 if first else random.choice((0.02, 1.0, 3.0, 3.0)) * random.random()
        self._clock.after(hang_timeouts, self._strike, self._left)

    def _strike(self, turn, worker=None):
        if turn != self._left:
            return
        job, self._left, self._moment = self._job, self._left - 1, None
        agents = [agent for agent in job.agents.values() if agent.alive]
        workers = [worker for agent in agents for worker in agent.workers.values()]
        if worker not in workers:
            worker = self._random.choice(workers) if workers else None
        if agents:
            agent = worker.agent if worker and self._random.random() < 0.7 else self._random.choice(agents)
            if self._kind in ("kill", "bad update", *_ERRORS):
                struck = worker and self._strike_worker(worker)
            else:
                struck = self._strike_host(agent, agents)
            job.seen[self._kind] += bool(struck)
        self.last_at, self._worn = self._clock.now, max(self._worn - 1, 0)
        if self._left:
            self._arm()

    def _strike_worker(self, worker):
        job, kind = self._job, self._kind
        if kind == "kill":
            job.trace("FAULT", f"rank {worker.rank} is killed in {worker.phase}")
            job.seen[f"kill in {worker.phase}"] += 1
            job.referee.note_fault(worker.rank, "exit")
            worker.agent.note_exit(worker, -signal.SIGKILL)
        elif kind == "bad update" and worker.phase == "step" and worker.memory.commit_index and not self._poisoned:
            job.trace("FAULT", f"the update to mark {worker.memory.commit_index + 1} is not finite")
            worker.group.poisoned_commit, self._poisoned = worker.memory.commit_index + 1, True
        elif kind in _ERRORS and worker.phase in _ERRORS[kind][1] and not (kind == "link error" and worker.in_doubt):
            job.trace("FAULT", f"{kind} on rank {worker.rank} in {worker.phase}")
            job.referee.note_fault(worker.rank, _FAULTS[kind].kind)
            worker.fail(_FAULTS[kind])
        else:
            return False
        return True

    def _strike_host(self, agent, agents):
        job, kind, random, now = self._job, self._kind, self._random, self._clock.now
        if (kind.startswith("controller") and not job.controller.alive) or (
            kind.startswith("stream") and not agent.line
        ):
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
            agent.line.reset()
        elif kind == "stream delayed":
            random.choice((agent.line.up, agent.line.down)).stall(now + 2 * random.random())
        elif kind == "partition":
            self._cut_off(agent, until=now + random.choice((2.0, 6.0)) * random.random())
        return True

    def _lose(self, agent, quietly):
        agent.end("is lost", quietly)
        if self._random.random() < 0.85:
            self._job.launch_host(self._random.choice((0.5, 4.0)) * self._random.random())

    def _cut_off(self, agent, until):
        agent.apart_until = max(agent.apart_until, until)
        if agent.line:
            agent.line.stall(until)
        self._clock.at(until, self._job.wake_groups)
