"""Matches each planned fault with the `fault` and `recovered` events that followed it, and lists them in a table."""

import math
from dataclasses import dataclass
from typing import Any

from rankguard.cli.drill.trial import Trial
from rankguard.faults.drill_faults import REPORTED_AS
from rankguard.proto.drill_folder import InjectedFault, PlannedFault
from rankguard.proto.events import FaultEvent, RecoveredEvent

EventFields = dict[str, Any]
_ROW = "{:<10}{:>5}{:>7}  {:<26}{:<24}{:<12}{:>9}{:>12}"


@dataclass(frozen=True)
class FaultOutcome:
    planned: PlannedFault
    injected: InjectedFault | None
    reported: EventFields | None
    recovered: EventFields | None

    @property
    def has_right_culprit(self) -> bool:
        expected = REPORTED_AS[self.planned.kind], self.planned.rank
        return bool(self.reported and (self.reported["kind"], self.reported["rank"]) == expected)


def outcomes_of(trial: Trial) -> tuple[list[FaultOutcome], list[EventFields]]:
    """Also returns the fault events that no planned fault accounts for."""
    unmatched = trial.events(FaultEvent)
    recoveries = trial.events(RecoveredEvent)
    faults = [(planned, trial.folder.injection(index)) for index, planned in enumerate(trial.folder.plan())]
    outcomes = []
    for index, (planned, injected) in enumerate(faults):
        # A fault inside this one's recovery may be reported first, so it does not end the search.
        later_times = (when.time for later, when in faults[index + 1 :] if when and not later.stage)
        until = next(later_times, math.inf)
        candidates = [event for event in unmatched if injected and injected.time <= event["time"] < until]
        reported = min(candidates, key=lambda event: event["rank"] != planned.rank, default=None)
        recovered = next((event for event in recoveries if reported and event["time"] >= reported["time"]), None)
        unmatched = [event for event in unmatched if event is not reported]
        outcomes.append(FaultOutcome(planned, injected, reported, recovered))
    return outcomes, unmatched


def table_of(outcomes: list[FaultOutcome]) -> list[str]:
    heading = _ROW.format("fault", "rank", "step", "injected in", "culprit", "source", "cost", "steps lost")
    return [heading, *map(_row, outcomes)]


def culprit_in(event: EventFields) -> str:
    who = "no rank" if event["rank"] is None else f"rank {event['rank']}"
    return f"{who}, {event['kind']}"


def _row(outcome: FaultOutcome) -> str:
    planned = outcome.planned
    injected = outcome.injected
    if not injected:
        return _ROW.format(planned.kind, planned.rank, "-", "(not injected)", "", "", "", "").rstrip()
    if not outcome.reported:
        culprit = "NOT NOTICED"
    elif outcome.has_right_culprit:
        culprit = culprit_in(outcome.reported)
    else:
        culprit = f"WRONG: {culprit_in(outcome.reported)}"
    recovery = ["-", "-", "-"]
    if recovered := outcome.recovered:
        lost = "not known" if recovered["steps_lost"] is None else recovered["steps_lost"]
        recovery = [recovered["source"], f"{recovered['time'] - injected.time:.2f} s", lost]
    return _ROW.format(planned.kind, planned.rank, injected.step, injected.moment, culprit, *recovery)
