"""Runs the scripts in scenarios/ against the controller's core.

Lines that start with `>` are inputs, and the indented lines below each are what the core must answer.
With REWRITE=1 those are written anew. After `train to step N` the job stands at mark N+1.
"""

import os
import re
import signal
from pathlib import Path

import pytest

from rankguard.faults.classify import from_exception
from rankguard.faults.exits import from_exit
from rankguard.modes import modes_from
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.core import Core

SCENARIOS = sorted(Path(__file__).with_name("scenarios").glob("*.txt"))


def numbers(text):
    return [int(number) for number in text.split(",") if number]


class Player:
    def __init__(self):
        self.core, self.now, self.step, self.mark, self.beat = Core(), 0.0, 0, 0, 0
        self.orders = []

    def play(self, line):
        self.orders = []
        line, _, text = line.partition(": ")
        settings = dict(re.findall(r"(\w+)=(\S+)", line))
        words = [word for word in line.split() if "=" not in word]
        if words[0] in ("rank", "ranks"):
            for rank in numbers(words[1]):
                getattr(self, "on_" + words[2].removesuffix("s"))(rank, *words[3:], text=text, **settings)
        else:
            getattr(self, words[0])(*words[1:], **settings)
        return [answer for order in self.orders for answer in describe(order)]

    def send(self, **body):
        self.orders += self.core.handle(pb.AgentMessage(**body), self.now)

    def report(self, rank, generation=None, **body):
        generation = self.core.generation if generation is None else int(generation)
        self.send(report=pb.Report(rank=rank, generation=generation, **body))

    def health(self, rank, **fields):
        self.beat += 1
        known = {"generation": self.core.generation, "mark": self.mark, "step": self.step, "phase": pb.STEP}
        self.send(health=pb.HealthBatch(ranks=[pb.Health(rank=rank, beat=self.beat, **(known | fields))]))

    # Inputs about the whole job

    def launch(self, ranks, modes="", max_restarts=None, api="yes", time_out="600"):
        self.__init__()
        self.ranks = range(int(ranks))
        job = pb.JobSpec(
            world_size=int(ranks),
            modes=modes_from({"RANKGUARD_MODES": modes}).enabled,
            max_restarts=max_restarts and int(max_restarts),
            uses_api=api == "yes",
            arrival_seconds=float(time_out),
        )
        self.send(hello=pb.Hello(host="host", address="127.0.0.1", ranks=self.ranks, log_dir="logs", job=job))
        for rank in self.ranks:
            self.on_start(rank)
        self.orders = []

    def job(self, **settings):
        """A launch, up to the first step."""
        self.launch(**settings)
        for action in (self.on_clean, self.on_resume):
            for rank in self.ranks:
                action(rank, has="", own="")
        self.orders = []

    def train(self, _to, _step, step):
        done = [pb.StepReport(step=number) for number in range(self.step, int(step))]
        self.step, self.mark = int(step), int(step) + 1
        for rank in self.ranks:
            self.health(rank, steps=done)

    def wait(self, seconds, silent="", agent="running"):
        self.now += float(seconds.removesuffix("s"))
        for number, rank in self.core.ranks.items() if agent == "running" else ():
            health = pb.Health()
            health.CopyFrom(rank.health)
            health.rank, health.beat = number, health.beat + (number not in numbers(silent))
            del health.steps[:]
            self.send(health=pb.HealthBatch(ranks=[health]))
        self.orders += self.core.tick(self.now)

    def recover(self):
        """Every rank does its part, and holds the last mark. Only the answers at the end are shown."""
        for action in (self.on_start, self.on_halt, self.on_clean, self.on_resume):
            for rank in self.ranks:
                if action != self.on_start or self.core.ranks[rank].status.name == "ORDERED":
                    action(rank)
        self.orders = [
            order for order in self.orders if order.notice.event in ("fault", "job_ended") or order.end.verdict
        ]

    def see(self, **states):
        """The answer to a look. `r1=idle` is rank 1, in a function of that name; `+` joins states."""
        sightings = []
        for name, text in states.items():
            state = text.split("+")
            for rank in map(int, name[1:].split("_")):
                flags = dict.fromkeys({"connected", "joining", "in_collective"}.intersection(state), True)
                stack = "" if "blind" in state else f"Stack\n  in {state[0]}"
                failing = from_exception(KeyError("label")) if "failing" in state else None
                sightings.append(pb.Sighting(rank=rank, place=f"in {state[0]}", stack=stack, failing=failing, **flags))
        self.send(sightings=pb.Sightings(ranks=sightings))

    def signal(self, name):
        self.send(signalled=pb.Signalled(signal=signal.Signals[name]))

    # Inputs about ranks

    def on_start(self, rank, **_):
        self.report(rank, started=pb.Started(pid=100 + rank, passed=self.mark))

    def on_exit(self, rank, how, text="", passed=None):
        code = int(how) if how.isdecimal() else -signal.Signals[how]
        fault = from_exit(code, text.split(" | ") if text else [])
        fault.step = self.step
        self.report(rank, exited=pb.Exited(code=code, passed=int(passed or self.mark), fault=fault))

    def on_raise(self, rank, name, text):
        fault = from_exception(type(name, (Exception,), {"__module__": "builtins"})(text))
        fault.step = self.step
        self.report(rank, fault=fault)

    def on_halt(self, rank, passed=None, **_):
        self.report(rank, halted=pb.Halted(passed=int(passed or self.mark)))

    def on_clean(self, rank, has=None, own=None, voted="", effect="1", digest="1", new="", generation=None, **_):
        marks = [self.mark] if has is None else numbers(has.strip("-"))
        copies = [
            pb.Copy(mark=mark, step=mark - 1, digests={"model": int(digest)}, effect=int(effect) or None)
            for mark in marks
        ]
        own_marks = [self.mark] if own is None else numbers(own.strip("-"))
        ready = pb.Ready(copies=copies, own_marks=own_marks, voted_marks=numbers(voted), pristine=bool(new))
        self.report(rank, generation, ready=ready)

    def on_resume(self, rank, generation=None, **_):
        self.report(rank, generation, reached=pb.Reached(stage=pb.RESUME))

    def on_return(self, rank, generation=None, **_):
        self.report(rank, generation, finished=pb.Finished())

    def on_stick(self, rank, **_):
        self.report(rank, stuck=pb.Stuck())

    def on_show(self, rank, phase, ballot="NO_BALLOT", collectives="0", **_):
        self.health(rank, phase=phase, ballot=ballot, collectives=int(collectives), waiting_in=int(collectives))


def describe(order):
    to = f"rank{'s' * (len(order.ranks) > 1)} {','.join(map(str, order.ranks))}" if order.ranks else "all"
    match order.WhichOneof("body"):
        case "notice" if order.notice.event in ("stage", "worker_started"):
            return []
        case "notice":
            return [f"log    {order.notice.sentence}"]
        case "start":
            return [f"order  {to}: start anew, for generation {order.generation}"]
        case "stop":
            return [f"order  {to}: stop, and get ready for generation {order.generation}"]
        case "settle":
            return [f"order  {to}: voters go on up to mark {order.settle.passed}"]
        case "form":
            transfers = "".join(f", {transfer.donor} repairs {transfer.receiver}" for transfer in order.form.transfers)
            return [f"order  {to}: form generation {order.generation} at mark {order.form.mark}{transfers}"]
        case "look":
            return [f"order  {to}: look{' at every stack' * order.look.all_stacks}"]
        case "release":
            return [f"order  {to}: return from the function"]
    return [f"order  end with code {order.end.exit_code}", *(f"verdict{line}" for line in order.end.verdict)]


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario(path):
    player, transcript = Player(), []
    for line in path.read_text().splitlines():
        if not line.startswith("  "):
            transcript.append(line)
        if line.startswith("> "):
            transcript += [f"  {answer}" for answer in player.play(line[2:])]
    if os.environ.get("REWRITE"):
        path.write_text("\n".join(transcript) + "\n")
    assert transcript == path.read_text().splitlines()
