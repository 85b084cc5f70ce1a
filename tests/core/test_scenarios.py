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
        self.orders, self.saved, self.disk_is = [], pb.Recalled(), "fine"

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
        if self.brief and self.core._ending:  # the ranks do their part in the last save, and only its outcome is shown
            for action in (self.on_halt, self.on_clean):
                for rank in self.ranks:
                    action(rank)
            self.orders = [order for order in self.orders if order.WhichOneof("body") in ("notice", "end")]
        return [answer for order in self.orders for answer in describe(order)]

    def send(self, **body):
        self.take(self.core.handle(pb.AgentMessage(**body), self.now))

    def take(self, orders):
        """Plays the agent's part in saved state. With `disk slow` it never finishes a write."""
        self.orders += orders
        for order in orders:
            if order.HasField("recall"):
                self.send(recalled=self.saved)
            elif order.HasField("persist") and self.disk_is != "slow":
                self.send(persisted=pb.Persisted(step=self.step, failed=self.disk_is == "full"))
            for rank in order.ranks if order.HasField("stand_in") else ():
                self.on_halt(rank)
                self.report(rank, ready=pb.Ready(own_marks=[self.mark], stand_in=True))

    def report(self, rank, generation=None, **body):
        generation = self.core.generation if generation is None else int(generation)
        self.send(report=pb.Report(rank=rank, generation=generation, **body))

    def health(self, rank, **fields):
        self.beat += 1
        known = {"generation": self.core.generation, "mark": self.mark, "step": self.step, "phase": pb.STEP}
        known |= {"warm_steps": self.step, "before_update": True}
        self.send(health=pb.HealthBatch(ranks=[pb.Health(rank=rank, beat=self.beat, **(known | fields))]))

    # Inputs about the whole job

    def launch(
        self,
        ranks,
        modes="",
        max_restarts=None,
        api="yes",
        time_out="600",
        hang=None,
        audit=0,
        skips=0,
        every=0,
        ending="brief",
    ):
        self.__init__()
        self.ranks, self.brief = range(int(ranks)), ending == "brief"
        job = pb.JobSpec(
            world_size=int(ranks),
            modes=modes_from({"RANKGUARD_MODES": modes}).enabled,
            max_restarts=max_restarts and int(max_restarts),
            uses_api=api == "yes",
            arrival_seconds=float(time_out),
            patience=pb.Patience(step=hang and float(hang)),
            schedule=pb.Schedule(
                audit_steps=int(audit),
                checkpoint_seconds=float(every) if every != "auto" else 0,
                checkpoint_auto=every == "auto",
            ),
            max_skipped_batches=int(skips),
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
        self.take(self.core.tick(self.now))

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
                flags = dict.fromkeys({"connected", "joining", "in_collective", "stopped"}.intersection(state), True)
                stack = "" if "blind" in state else f"Stack\n  in {state[0]}"
                failing = from_exception(KeyError("label")) if "failing" in state else None
                sightings.append(pb.Sighting(rank=rank, place=f"in {state[0]}", stack=stack, failing=failing, **flags))
        self.send(sightings=pb.Sightings(ranks=sightings))

    def idle(self, seconds, **settings):
        """Like `wait`, second by second."""
        for _ in range(int(seconds.removesuffix("s"))):
            self.wait("1s", **settings)

    def signal(self, name, grace=None):
        self.send(signalled=pb.Signalled(signal=signal.Signals[name], save_seconds=grace and float(grace)))

    def command(self, verb):
        self.send(command=pb.Command(verb=verb, id=int(self.now * 1000) + len(verb)))

    def disk(self, state):
        self.disk_is = state

    def snapshot(self, loop=0, on_disk=False, error=""):
        self.saved = pb.Recalled(mark=self.mark, step=self.step, loop=int(loop), source="snapshot")
        stored = pb.Stored(mark=self.mark, step=self.step, on_disk=on_disk, path="ckpt", error=error)
        stored.stall_seconds = stored.work_seconds = 0.5
        self.send(stored=stored)

    def checkpoint(self, **settings):
        self.snapshot(on_disk=True, **settings)

    def spoilt(self):
        self.report(0, spoilt=pb.Fault(kind="result", step=self.step, message="w is NaN", spoilt=True, anonymous=True))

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

    def on_clean(
        self, rank, has=None, own=None, voted="", effect="1", digest="1", new="", loops=1, generation=None, **_
    ):
        marks = [self.mark] if has is None else numbers(has.strip("-"))
        copies = [
            pb.Copy(mark=mark, step=mark - 1, digests={"model": int(digest)}, effect=int(effect) or None)
            for mark in marks
        ]
        own_marks = [self.mark] if own is None else numbers(own.strip("-"))
        ready = pb.Ready(copies=copies, own_marks=own_marks, voted_marks=numbers(voted), pristine=bool(new))
        ready.loops_begun = int(loops)
        self.report(rank, generation, ready=ready)

    def on_resume(self, rank, generation=None, **_):
        self.report(rank, generation, reached=pb.Reached(stage=pb.RESUME))

    def on_return(self, rank, generation=None, **_):
        self.report(rank, generation, finished=pb.Finished())

    def on_pause(self, rank, saved="", **_):
        self.health(rank, phase=pb.PAUSED)
        self.report(rank, paused=pb.Paused(step=self.step, saved=bool(saved)))

    def on_stick(self, rank, **_):
        self.report(rank, stuck=pb.Stuck())

    def on_show(self, rank, phase, ballot="NO_BALLOT", collectives="0", allowance=0, **_):
        self.health(
            rank,
            phase=phase,
            ballot=ballot,
            allowance=int(allowance),
            collectives=int(collectives),
            waiting_in=int(collectives),
        )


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
            transfers += ", from saved state" * order.form.from_saved
            transfers += "".join(f", skipping step {step}" for step in order.form.skipped_steps)
            return [f"order  {to}: form generation {order.generation} at mark {order.form.mark}{transfers}"]
        case "look":
            return [f"order  {to}: look{' at every stack' * order.look.all_stacks}"]
        case "recall":
            return []
        case "stand_in":
            return [f"order  {to}: the agent stands in"]
        case "persist":
            persist = order.persist
            what = f"mark {persist.mark} of rank {persist.donor}" if persist.mark else "the newest snapshot"
            return [f"order  write {what}"] if persist.newest else []
        case "errands" | "proceed" as kind:
            bits = getattr(order, kind).orders
            errands = ", ".join(name.lower() for name, bit in pb.Errand.items() if bits & bit) or "go on"
            return [f"order  {'at the next gate' if kind == 'errands' else 'paused ranks'}: {errands}"]
        case "answer":
            return [f"answer {'ok' if order.answer.ok else 'no'}: {order.answer.text}"]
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
