"""Reads a job's events for the benchmarks."""

from rankguard.cli.eventlog.reader import read_log


def events_of(log_dir, name):
    """The fields of each event of that name, with its time."""
    return [{"time": event.time, **event.fields} for event in read_log([log_dir]).events if event.name == name]
