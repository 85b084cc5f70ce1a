"""The data that timeline.js draws. Times are seconds since the first launch."""

from collections.abc import Iterable, Mapping, Sequence

from rankguard.cli.eventlog.incidents import LoggedFault
from rankguard.cli.eventlog.launches import Launch, ranks_placed_by
from rankguard.cli.report.labels import STAGES
from rankguard.cli.report.tables import IncidentRow
from rankguard.cli.report.time_accounting import TimeSpan, TimeUse
from rankguard.faults.kinds import TRAITS, FaultKind
from rankguard.launcher.logs.job_log import printable
from rankguard.proto.events import CheckpointSavedEvent, Event, HostJoinedEvent, ProgressEvent, StragglerEvent


def plot_of(launches: Sequence[Launch], spans: Sequence[TimeSpan], rows: Sequence[IncidentRow]) -> dict[str, object]:
    origin = launches[0].began

    def at(time: float) -> float:
        return round(time - origin, 3)

    def listed(event_type: type[Event], *keys: str) -> list[list[float | None]]:
        events = (event for launch in launches for event in launch.named(event_type))
        points = ([at(event.time), *(_rounded(event.number(key)) for key in keys)] for event in events)
        return sorted(points, key=lambda point: point[0] or 0)

    joins = (ranks_placed_by(event) for launch in launches for event in launch.named(HostJoinedEvent))
    ranks_of_hosts = {ranks[0]: ranks for ranks in joins if ranks}  # by first rank
    incidents = []
    for row in rows:
        incident = row.incident
        stages = []
        since = incident.began
        for name in STAGES:
            if name in incident.stages:
                until = since + incident.stages[name]
                stages.append([name, at(since), at(until)])
                since = until
        unnoticed = [span.began for span in row.spans if span.use is TimeUse.UNNOTICED]
        incidents.append(
            {
                "since": at(min([incident.began, *unnoticed])),
                "began": at(incident.began),
                "ended": at(incident.ended or row.launch.last_heard),
                "faults": [marker for fault in incident.faults for marker in _markers(fault, ranks_of_hosts)],
                "stages": stages,
            }
        )
    return {
        "ranks": max(launch.world_size for launch in launches),
        "hosts": _first_ranks(launches[-1].hosts.items()),
        "spans": [[at(span.began), at(span.ended), span.use.name.lower()] for span in spans],
        "incidents": incidents,
        "progress": listed(ProgressEvent, "step", "step_seconds", "loss"),
        "checkpoints": listed(CheckpointSavedEvent, "step"),
        "stragglers": listed(StragglerEvent, "rank", "slowdown"),
    }


def _markers(fault: LoggedFault, ranks_of_hosts: Mapping[int, list[int]]) -> list[tuple[str, int]]:
    """Kinds and ranks. A lost host has a marker on each of its ranks, and a fault with no culprit has one on -1."""
    first = -1 if fault.rank is None else fault.rank
    ranks = ranks_of_hosts.get(first, [first]) if fault.kind == FaultKind.HOST else [first]
    return [(fault.kind if fault.kind in TRAITS else "unknown", rank) for rank in ranks]


def _rounded(number: float | None) -> float | None:
    if number is None:
        return None
    return int(number) if number.is_integer() else float(f"{number:.5g}")


def _first_ranks(hosts: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    """Each host with its first rank."""
    firsts: list[tuple[int, str]] = []
    for rank, host in sorted(hosts):
        if not firsts or firsts[-1][1] != host:
            firsts.append((rank, host))
    return [(rank, printable(host)) for rank, host in firsts]
