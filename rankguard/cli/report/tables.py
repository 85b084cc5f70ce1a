"""The rows of the page's tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rankguard.cli.eventlog.incidents import LoggedFault, LoggedIncident
from rankguard.cli.eventlog.launches import Launch, ranks_placed_by
from rankguard.cli.report.labels import event_text
from rankguard.cli.report.time_accounting import TimeSpan, TimeUse
from rankguard.faults.kinds import FaultKind
from rankguard.proto.events import HostRetiredEvent, StragglerEvent

_HOST_NOTES = {StragglerEvent.NAME: "straggler", HostRetiredEvent.NAME: "retired"}


@dataclass
class IncidentRow:
    """An incident, with what it cost."""

    number: int
    incident: LoggedIncident
    launch: Launch
    spans: list[TimeSpan] = field(default_factory=list)

    @property
    def first_fault(self) -> LoggedFault:
        return next(iter(self.incident.faults), LoggedFault(self.incident.began, "unknown", None, "", None, ""))

    @property
    def costs(self) -> dict[TimeUse, float]:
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
class EventRow:
    time: float  # of its last occurrence
    name: str
    text: str
    times: int = 1


def seconds_by_use(spans: Iterable[TimeSpan]) -> dict[TimeUse, float]:
    seconds: dict[TimeUse, float] = defaultdict(float)
    for span in spans:
        seconds[span.use] += span.ended - span.began
    return dict(seconds)


def incident_rows(launches: Sequence[Launch], spans: Iterable[TimeSpan]) -> list[IncidentRow]:
    pairs = ((incident, launch) for launch in launches for incident in launch.incidents)
    incidents = [IncidentRow(number, incident, launch) for number, (incident, launch) in enumerate(pairs, 1)]
    for span in spans:
        if span.incident is not None:
            incidents[span.incident].spans.append(span)
    return incidents


def host_rows(launches: Sequence[Launch], incidents: Iterable[IncidentRow]) -> list[HostRow]:
    """The worst first. Hosts that are to blame for one incident share its cost."""
    hosts: dict[str, HostRow] = {}

    def row(name: str) -> HostRow:
        if name not in hosts:
            hosts[name] = HostRow(name)
        return hosts[name]

    for event in (event for launch in launches for event in launch.events):
        if ranks_placed_by(event):
            row(event.text("host"))
        elif note := _HOST_NOTES.get(event.name):
            row(event.text("host")).notes.add(note)
    for incident_row in incidents:
        for fault in incident_row.incident.faults:
            row(fault.host).faults[fault.kind] += 1
            if fault.rank is not None and fault.kind != FaultKind.HOST:
                row(fault.host).ranks.add(fault.rank)
        blamed = {fault.host for fault in incident_row.incident.faults}
        cost = incident_row.cost
        for name in blamed:
            row(name).cost += cost / len(blamed)
    return sorted(hosts.values(), key=lambda host: (-host.faults.total(), -host.cost, -len(host.notes), host.name))


def event_rows(launches: Sequence[Launch]) -> list[EventRow]:
    """The newest first, and each text once."""
    rows: dict[tuple[str, str], EventRow] = {}
    for event in (event for launch in launches for event in launch.events):
        if text := event_text(event):
            earlier = rows.pop((event.name, text), None)
            rows[event.name, text] = EventRow(event.time, event.name, text, earlier.times + 1 if earlier else 1)
    return list(reversed(rows.values()))
