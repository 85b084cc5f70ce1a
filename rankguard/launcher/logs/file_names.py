"""The files of a log: the one that all read, and those of launchers that wrote while another held it."""

import glob
from pathlib import Path

from rankguard.proto.events import JobStartedEvent

EVENTS_FILE = "events.jsonl"
SCHEDULER_FILE = "scheduler.log"
HOSTS_FOLDER = "hosts"


def host_file(log: Path, launcher: str) -> Path:
    return log.parent / HOSTS_FOLDER / f"{log.stem}.{launcher}{log.suffix}"


def host_files(log: Path) -> list[Path]:
    return sorted((log.parent / HOSTS_FOLDER).glob(f"{glob.escape(log.stem)}.*{glob.escape(log.suffix)}"))


def is_start(line: bytes) -> bool:
    return f'"event": "{JobStartedEvent.NAME}"'.encode() in line
