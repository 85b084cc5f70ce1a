"""Steps done in equal wall-clock time: rankguard against torchrun with no fault, and with kills against without.

Two runs of one job differ by more than the targets. So two jobs are up at once, and get the machine in turns of a
second. All processes of the other are stopped meanwhile, so each side pays for its own launcher.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from comparison import against, spread
from contenders import failure, rankguard, start, torchrun

TURN_SECONDS, WARM_UP_STEPS, QUIET_SECONDS = 1.0, 100, 20


class Job:
    def __init__(self, words, stack):
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._log = self._folder / "steps_0.jsonl"
        self._log.touch()
        self._process = stack.enter_context(start([*words, "--steps=10000000"], self._folder))
        stack.callback(self._process.kill)
        self._stopped = []
        self._wait_until(lambda: self._steps() > WARM_UP_STEPS)
        self.suspend()

    def turn(self, kill=False):
        """Steps a second."""
        before, began = self._steps(), time.monotonic()
        self.resume()
        if kill:
            time.sleep(random.uniform(0.1, 0.2))
            random.choice(self._workers()).kill()
        time.sleep(max(0, began + TURN_SECONDS - time.monotonic()))
        seconds = time.monotonic() - began
        self.suspend()
        if self._process.poll() is not None:
            raise failure(self._folder)
        return (self._steps() - before) / seconds

    def suspend(self):
        """Parents first, so that none sees a child stand still."""
        while new := [process for process in self._processes() if process not in self._stopped]:
            self._stopped += new
            for process in new:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()

    def resume(self):
        while self._stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._stopped.pop().resume()

    def launcher_share(self):
        """Of one core: every process but the workers."""
        self.resume()
        workers = self._workers()
        others = [process for process in self._processes() if process not in workers]

        def seconds():
            tasks = (task for process in others for task in Path(f"/proc/{process.pid}/task").iterdir())
            return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

        before = seconds()
        time.sleep(QUIET_SECONDS)
        return (seconds() - before) / QUIET_SECONDS

    def events(self, name):
        lines = (self._folder / "rankguard_logs" / "events.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == name]

    def _workers(self):
        pids = {event["rank"]: event["pid"] for event in self.events("worker_started")}.values()
        return [process for process in self._processes() if pid_in_its_namespace(process) in pids]

    def _processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def _steps(self):
        last = self._log.read_text().splitlines()[-1:]
        return json.loads(last[0])[0] if last else 0

    def _wait_until(self, condition):
        while not condition():
            if self._process.poll() is not None:
                raise failure(self._folder)
            time.sleep(0.1)


def pid_in_its_namespace(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("NSpid:")[2].splitlines()[0].split()[-1])


def overhead(rounds, turns):
    steps, ratios, shares = {"torchrun": [], "rankguard": []}, [], []
    for _ in range(rounds):
        with contextlib.ExitStack() as stack:
            jobs = Job(torchrun(ranks=2), stack), Job(rankguard(ranks=2), stack)
            rates = zip(*([job.turn() for job in jobs] for _ in range(turns)), strict=True)
            for seconds, rate in zip(steps.values(), rates, strict=True):
                seconds.append(1 / statistics.mean(rate))
            ratios.append(steps["rankguard"][-1] / steps["torchrun"][-1])
            shares += [] if shares else [jobs[1].launcher_share()]
    print("A step with no fault, on 2 ranks")
    for name, seconds in steps.items():
        print(f"  {name:10} {spread(seconds, 1000)} ms")
    print(f"  ratio      {against(statistics.median(ratios), 1.03)}; rounds: {spread(ratios, digits=3)}")
    print(f"  the launcher's share of one core: {against(shares[0], 0.02)}", flush=True)


def goodput(rounds, turns, period, target):
    ratios, kills = [], range(period // 2, turns, period)
    for _ in range(rounds):
        with contextlib.ExitStack() as stack:
            clean, struck = Job(rankguard(), stack), Job(rankguard(), stack)
            rates = [(clean.turn(), struck.turn(kill=turn in kills)) for turn in range(turns)]
            if (len(clean.events("fault")), len(struck.events("recovered"))) != (0, len(kills)):
                raise RuntimeError(f"other faults than the kills: {clean.events('fault') + struck.events('fault')}")
            without, with_kills = map(sum, zip(*rates, strict=True))
            ratios.append(with_kills / without)
    print(f"Goodput on 4 ranks, with a kill every {period} s")
    print(
        f"  {against(statistics.median(ratios), target, at_most=False)}; rounds: {spread(ratios, digits=3)}", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--only", choices=["step", "kills"])
    args = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores; medians and ranges of {args.rounds} rounds of {args.turns} turns")
    if args.only != "kills":
        overhead(args.rounds, args.turns)
    if args.only != "step":
        goodput(args.rounds, args.turns, 15, 0.97)
        goodput(args.rounds, args.turns, 2, 0.85)
