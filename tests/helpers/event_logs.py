"""Writes logs of jobs that would take too long, or too many hosts, to run."""

import json

STAGES = {"stop": 0.04, "clean": 0.02, "rebuild_group": 0.02, "repair": 0.07, "resume": 0.05}


class EventLogBuilder:
    def __init__(self, now=1_800_000_000.0):
        self.now = now
        self.generation = 0
        self.step = 0
        self.events = []
        self.hosts = {}

    def add(self, event, after=0.0, **fields):
        self.now += after
        self.events.append({"time": self.now, "event": event, "generation": self.generation, **fields})
        return self

    def launch(self, ranks=4, per_host=4, after=0.0, script="train.py"):
        self.generation = 0
        self.add("job_started", after, script=script, world_size=ranks, modes=["ARF"])
        self.hosts = {rank: f"node{rank // per_host}" for rank in range(ranks)}
        for node, first in enumerate(range(0, ranks, per_host) if ranks > per_host else ()):
            self.add("host_joined", host=self.hosts[first], node=node, ranks=[*range(first, first + per_host)])
        self.now += 1.0
        for rank in range(ranks):
            self.start(rank)
        return self

    def start(self, rank):
        return self.add("worker_started", rank=rank, host=self.hosts[rank], pid=len(self.events))

    def train(self, steps, step_seconds=1.0, every=1, loss=lambda step: 2 + 50 / (step + 10)):
        for done in range(0, steps, every):
            self.step += (taken := min(every, steps - done))
            self.add("progress", taken * step_seconds, step=self.step, step_seconds=step_seconds, loss=loss(self.step))
        return self

    def fault(self, kind="exit", rank=1, message="was killed by SIGKILL"):
        self.add("fault", kind=kind, rank=rank, host=self.hosts.get(rank), step=self.step, message=message)
        self.generation += 1
        return self.start(rank) if kind in ("exit", "hang") else self

    def recover(self, source="replica", lost=0, stages=STAGES):
        for name, seconds in stages.items():
            self.add("stage", seconds, name=name, seconds=seconds)
        self.step -= lost
        seconds = round(sum(stages.values()), 6)
        return self.add(
            "recovered", step=self.step, source=source, steps_lost=lost, seconds=seconds, setup_seconds=0.01
        )

    def save(self):
        return self.add("checkpoint_saved", step=self.step, path=f"ckpt/step_{self.step:08}", bytes=10**9, seconds=1.5)

    def end(self, exit_code=0, reason="all ranks finished", goodput=None, after=0.0):
        return self.add("job_ended", after, exit_code=exit_code, reason=reason, goodput=goodput)

    def write(self, folder, events=None, skew=0.0):
        folder.mkdir(exist_ok=True)
        lines = (json.dumps(event | {"time": event["time"] + skew}) + "\n" for event in events or self.events)
        (folder / "events.jsonl").write_text("".join(lines))
        return folder
