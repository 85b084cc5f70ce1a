"""Reads events.jsonl with the hosts' own files beside it, and merges the folders of several hosts."""

import heapq
import json
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rankguard.errors import UsageError
from rankguard.launcher.logs.file_names import EVENTS_FILE, host_files
from rankguard.proto.events import Event, HostLeftEvent, JobEndedEvent, JobStartedEvent

_LARGEST = 2.0**63  # sums of such numbers stay finite
_LAST_TIME = 2.0**37  # within the calendar
_DELIVERY_SECONDS = 10.0  # between two hosts' records of one event, once their clocks agree
_MEASURED = ("seconds", "step_seconds", "goodput")  # to the microsecond, so only the same event has the same


@dataclass(slots=True)
class LoggedEvent:
    """A field that is missing, or of another type, reads as None or as empty."""

    time: float
    name: str
    generation: int
    fields: Mapping[str, object]

    def is_a(self, *event_types: type[Event]) -> bool:
        return any(self.name == event_type.NAME for event_type in event_types)

    def number(self, key: str) -> float | None:
        value = self.fields.get(key)
        return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else None

    def integer(self, key: str) -> int | None:
        value = self.fields.get(key)
        return value if isinstance(value, int) and abs(value) < _LARGEST else None

    def seconds(self, key: str = "seconds") -> float:
        return max(0.0, self.number(key) or 0.0)

    def text(self, key: str) -> str:
        value = self.fields.get(key)
        return value if isinstance(value, str) else ""

    def texts(self, key: str) -> list[str]:
        values = self.fields.get(key)
        return [value for value in values if isinstance(value, str)] if isinstance(values, list) else []

    def flag(self, key: str) -> bool | None:
        value = self.fields.get(key)
        return value if isinstance(value, bool) else None


@dataclass
class EventLog:
    events: list[LoggedEvent]
    unreadable_lines: int


def read_log(folders: Iterable[Path]) -> EventLog:
    """All events once, by the clock of the first folder. A folder's events.jsonl may stand for it."""
    paths = [folder if folder.is_file() else folder / EVENTS_FILE for folder in folders]
    files = {path.resolve(): path for path in paths}
    known: dict[str, list[float]] = defaultdict(list)  # the times at which each distinct event was logged
    by_folder = []
    unreadable = 0
    for path in files.values():
        log = _read_with_host_files(path)
        unreadable += log.unreadable_lines
        by_folder.append(_new_events(log.events, known) if len(files) > 1 else log.events)
    return EventLog(list(heapq.merge(*by_folder, key=lambda event: event.time)), unreadable)


def _read_with_host_files(path: Path) -> EventLog:
    """The log's writer adds the hosts' lines to it, but not those that come when there is no writer."""
    lines = list(_lines(path))
    seen = set(lines)
    others = [line for file in host_files(path) for line in _lines(file) if line not in seen]
    events = list(filter(None, map(_parse, lines)))
    late = sorted(filter(None, map(_parse, others)), key=lambda event: event.time)
    unreadable = len(lines) + len(others) - len(events) - len(late)
    # A further host's start is no new launch, unless it came after all else and its log never got a writer.
    has_ended = bool(events) and events[-1].is_a(JobEndedEvent, HostLeftEvent)
    last = events[-1].time if events else 0.0
    late = [e for e in late if not e.is_a(JobStartedEvent) or (e.time > last and not has_ended)]
    return EventLog(list(heapq.merge(events, late, key=lambda event: event.time)), unreadable)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as lines:
            yield from filter(None, map(str.strip, lines))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _parse(line: str) -> LoggedEvent | None:
    # A host that lost power leaves half a line, and the next launch appends to that.
    for text in (line, line[line.rfind('{"time": ') :]):
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            continue
        match record:
            case {"time": int(time) | float(time), "event": str(name)} if 0 <= time < _LAST_TIME:
                del record["time"], record["event"]
                generation = record.pop("generation", 0)
                return LoggedEvent(time, name, generation if isinstance(generation, int) else 0, record)
    return None


def _new_events(events: list[LoggedEvent], known: dict[str, list[float]]) -> list[LoggedEvent]:
    """The events that no earlier folder has. Those that it shares correct its clock. All are added to `known`."""
    keys = [repr((event.name, event.generation, event.fields)) for event in events]
    gaps = [
        known[key][0] - event.time
        for key, event in zip(keys, events, strict=True)
        if len(known[key]) == 1 and any(map(event.number, _MEASURED))
    ]
    skew = statistics.median(gaps) if gaps else 0.0
    matched: dict[str, int] = defaultdict(int)  # each earlier record stands for at most one of this folder's
    new = []
    for key, event in zip(keys, events, strict=True):
        event.time += skew
        slack = _LAST_TIME if event.seconds() else _DELIVERY_SECONDS
        times = known[key]
        index = bisect_left(times, event.time - slack, lo=matched[key])
        if index == len(times) or times[index] > event.time + slack or event.is_a(JobStartedEvent):
            times.insert(index, event.time)
            new.append(event)
        matched[key] = index + 1
    return new
