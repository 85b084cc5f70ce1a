"""What two runs show: where their state first differs, and whom each fault was blamed on."""

from dataclasses import dataclass
from typing import Any

from rankguard.cli.drill.trial import Trial
from rankguard.faults.drill_faults import REPORTED_AS
from rankguard.faults.phrases import rank_list
from rankguard.proto.drill_folder import InjectedFault, PlannedFault
from rankguard.proto.events import FaultEvent, RecoveredEvent

Event = dict[str, Any]
_ROW = "{:<10}{:>5}{:>7}  {:<26}{:<24}{:<12}{:>9}{:>12}"


@dataclass(frozen=True)
class Difference:
    step: int  # how many were done
    time: float  # in the second of the two runs
    what: str

    def __str__(self) -> str:
        return f"{f'after step {self.step - 1}' if self.step else 'before the first step'}, in {self.what}"


@dataclass(frozen=True)
class Outcome:
    fault: PlannedFault
    strike: InjectedFault | None
    blamed: Event | None
    recovery: Event | None

    @property
    def is_right(self) -> bool:
        expected = REPORTED_AS[self.fault.kind], self.fault.rank
        return bool(self.blamed and (self.blamed["kind"], self.blamed["rank"]) == expected)


def first_difference(first: Trial, second: Trial) -> Difference | None:
    """A rank that was killed may have no reading of some commit index. Its next one shows the same."""
    for commit_index in sorted({commit_index for own in second.readings for commit_index in own}):
        pairs = {
            rank: (ours[commit_index], theirs[commit_index])
            for rank, (ours, theirs) in enumerate(zip(first.readings, second.readings, strict=True))
            if commit_index in ours and commit_index in theirs
        }
        differing: dict[str, list[int]] = {}
        for rank, (one, other) in pairs.items():
            keys = [key for key in one.digests | other.digests if one.digests.get(key) != other.digests.get(key)]
            for what in map(repr, keys) if one.step == other.step else ["the number of steps"]:
                differing.setdefault(what, []).append(rank)
        if differing:
            (_, reading), shown = next(iter(pairs.values())), list(differing.items())[:4]
            return Difference(reading.step, reading.time, ", ".join(f"{k} on {rank_list(r)}" for k, r in shown))
    if first.steps != second.steps:
        return Difference(min(first.steps, second.steps), float("inf"), "the number of steps")
    return None


def unseeded_generators(first: Trial, second: Trial) -> list[str]:
    """Those that began in another state in each run, and that the loop draws from."""
    names = set()
    for ours, theirs in zip(first.readings, second.readings, strict=True):
        if ours and theirs:
            begin, end, other = ours[min(ours)].generators, ours[max(ours)].generators, theirs[min(theirs)].generators
            names |= {name for name, digest in begin.items() if digest not in (end.get(name), other.get(name))}
    return sorted(names)


def outcomes_of(trial: Trial) -> tuple[list[Outcome], list[Event]]:
    """With the fault events that no planned fault accounts for."""
    events, recoveries, outcomes = trial.events(FaultEvent), trial.events(RecoveredEvent), []
    plan = trial.folder.plan()
    strikes = [trial.folder.injection(index) for index in range(len(plan))]
    for index, (fault, strike) in enumerate(zip(plan, strikes, strict=True)):
        later = zip(plan[index + 1 :], strikes[index + 1 :], strict=True)
        until = next((other.time for planned, other in later if other and not planned.stage), float("inf"))
        meanwhile = [event for event in events if strike and strike.time <= event["time"] < until]
        blamed = min(meanwhile, key=lambda event: event["rank"] != fault.rank, default=None)
        recovery = next((event for event in recoveries if blamed and event["time"] >= blamed["time"]), None)
        events = [event for event in events if event is not blamed]
        outcomes.append(Outcome(fault, strike, blamed, recovery))
    return outcomes, events


def table(outcomes: list[Outcome]) -> list[str]:
    rows = [_ROW.format("fault", "rank", "step", "struck in", "culprit", "source", "cost", "steps lost")]
    for outcome in outcomes:
        fault, strike, blamed, recovery = outcome.fault, outcome.strike, outcome.blamed, outcome.recovery
        if not strike:
            rows.append(_ROW.format(fault.kind, fault.rank, "-", "(did not strike)", *[""] * 4).rstrip())
            continue
        culprit = culprit_in(blamed) if blamed else "NOT NOTICED"
        culprit = f"WRONG: {culprit}" if blamed and not outcome.is_right else culprit
        recovered = []
        if recovery:
            lost = "not known" if recovery["steps_lost"] is None else recovery["steps_lost"]
            recovered = [recovery["source"], f"{recovery['time'] - strike.time:.2f} s", lost]
        rows.append(_ROW.format(fault.kind, fault.rank, strike.step, strike.moment, culprit, *(recovered or "---")))
    return rows


def culprit_in(event: Event) -> str:
    return f"{'no rank' if event['rank'] is None else rank_list([event['rank']])}, {event['kind']}"
