"""What timeline.js draws. Times are seconds since the first launch."""

from collections.abc import Iterable, Mapping, Sequence

from rankguard.cli.eventlog.incidents import Fault
from rankguard.cli.eventlog.launches import Launch, ranks_placed_by
from rankguard.cli.report.tables import Case
from rankguard.cli.report.time_accounting import Span, Use
from rankguard.cli.report.wording import STAGES
from rankguard.faults.kinds import TRAITS, FaultKind
from rankguard.launcher.logs.job_log import printable
from rankguard.proto.events import CheckpointSavedEvent, Event, HostJoinedEvent, ProgressEvent, StragglerEvent


def plot_of(launches: Sequence[Launch], spans: Sequence[Span], cases: Sequence[Case]) -> dict[str, object]:
    origin = launches[0].began

    def at(time: float) -> float:
        return round(time - origin, 3)

    def listed(event_type: type[Event], *keys: str) -> list[list[float | None]]:
        events = (event for launch in launches for event in launch.named(event_type))
        return sorted(([at(e.time), *(_short(e.number(key)) for key in keys)] for e in events), key=lambda r: r[0] or 0)

    joins = (ranks_placed_by(event) for launch in launches for event in launch.named(HostJoinedEvent))
    slots = {ranks[0]: ranks for ranks in joins if ranks}
    incidents = []
    for case in cases:
        incident, since = case.incident, case.incident.began
        stages = [
            [name, at(since), at(since := since + incident.stages[name])] for name in STAGES if name in incident.stages
        ]
        unnoticed = [span.began for span in case.spans if span.use is Use.UNNOTICED]
        incidents.append(
            {
                "since": at(min([incident.began, *unnoticed])),
                "began": at(incident.began),
                "ended": at(incident.ended or case.launch.last_heard),
                "faults": [commit_index for fault in incident.faults for commit_index in _commit_indices(fault, slots)],
                "stages": stages,
            }
        )
    return {
        "ranks": max(launch.world_size for launch in launches),
        "hosts": _runs(launches[-1].hosts.items()),
        "spans": [[at(span.began), at(span.ended), span.use.name.lower()] for span in spans],
        "incidents": incidents,
        "progress": listed(ProgressEvent, "step", "step_seconds", "loss"),
        "checkpoints": listed(CheckpointSavedEvent, "step"),
        "stragglers": listed(StragglerEvent, "rank", "slowdown"),
    }


def _commit_indices(fault: Fault, slots: Mapping[int, list[int]]) -> list[tuple[str, int]]:
    """A lost host has one on each of its ranks, and a fault with no culprit has one on rank -1."""
    first = -1 if fault.rank is None else fault.rank
    ranks = slots.get(first, [first]) if fault.kind == FaultKind.HOST else [first]
    return [(fault.kind if fault.kind in TRAITS else "unknown", rank) for rank in ranks]


def _short(number: float | None) -> float | None:
    if number is None:
        return None
    return int(number) if number.is_integer() else float(f"{number:.5g}")


def _runs(hosts: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    """Each host with its first rank."""
    runs: list[tuple[int, str]] = []
    for rank, host in sorted(hosts):
        if not runs or runs[-1][1] != host:
            runs.append((rank, host))
    return [(rank, printable(host)) for rank, host in runs]
