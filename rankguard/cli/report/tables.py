"""The rows of the page's tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rankguard.cli.eventlog.incidents import Fault, Incident
from rankguard.cli.eventlog.launches import Launch, ranks_placed_by
from rankguard.cli.report.time_accounting import Span, Use
from rankguard.cli.report.wording import remark
from rankguard.faults.kinds import FaultKind
from rankguard.proto.events import HostRetiredEvent, StragglerEvent


@dataclass
class Case:
    """An incident, with what it cost."""

    number: int
    incident: Incident
    launch: Launch
    spans: list[Span] = field(default_factory=list)

    @property
    def first(self) -> Fault:
        return next(iter(self.incident.faults), Fault(self.incident.began, "unknown", None, "", None, ""))

    @property
    def costs(self) -> dict[Use, float]:
        return seconds_by_use(self.spans)

    @property
    def cost(self) -> float:
        return sum(self.costs.values())


@dataclass
class HostRow:
    name: str
    faults: Counter[str] = field(default_factory=Counter)  # by kind
    ranks: set[int] = field(default_factory=set)  # the culprits
    cost: float = 0.0
    notes: set[str] = field(default_factory=set)


@dataclass
class Remark:
    time: float  # of the last
    event: str
    text: str
    times: int = 1


def seconds_by_use(spans: Iterable[Span]) -> dict[Use, float]:
    seconds: dict[Use, float] = defaultdict(float)
    for span in spans:
        seconds[span.use] += span.ended - span.began
    return dict(seconds)


def cases_of(launches: Sequence[Launch], spans: Iterable[Span]) -> list[Case]:
    incidents = ((incident, launch) for launch in launches for incident in launch.incidents)
    cases = [Case(number, *pair) for number, pair in enumerate(incidents, 1)]
    for span in spans:
        if span.incident is not None:
            cases[span.incident].spans.append(span)
    return cases


def hosts_of(launches: Sequence[Launch], cases: Iterable[Case]) -> list[HostRow]:
    """The worst first. Hosts that are to blame for one incident share its cost."""
    hosts: dict[str, HostRow] = {}

    def row(name: str) -> HostRow:
        return hosts.get(name) or hosts.setdefault(name, HostRow(name))

    for event in (event for launch in launches for event in launch.events):
        if ranks_placed_by(event):
            row(event.text("host"))
        elif note := {StragglerEvent.NAME: "straggler", HostRetiredEvent.NAME: "retired"}.get(event.name):
            row(event.text("host")).notes.add(note)
    for case in cases:
        for fault in case.incident.faults:
            row(fault.host).faults[fault.kind] += 1
            if fault.rank is not None and fault.kind != FaultKind.HOST:
                row(fault.host).ranks.add(fault.rank)
        blamed, cost = {fault.host for fault in case.incident.faults}, case.cost
        for name in blamed:
            row(name).cost += cost / len(blamed)
    return sorted(hosts.values(), key=lambda host: (-host.faults.total(), -host.cost, -len(host.notes), host.name))


def remarks_of(launches: Sequence[Launch]) -> list[Remark]:
    """The newest first, and each text once."""
    remarks: dict[tuple[str, str], Remark] = {}
    for event in (event for launch in launches for event in launch.events):
        if text := remark(event):
            earlier = remarks.pop((event.name, text), None)
            remarks[event.name, text] = Remark(event.time, event.name, text, earlier.times + 1 if earlier else 1)
    return list(reversed(remarks.values()))
