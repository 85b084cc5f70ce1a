"""The event files of a SummaryWriter. They are cut to their earlier sizes, so images and text go back with the rest."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Any

import psutil

from rankguard.trackers.rewinding import private
from rankguard.trackers.rewinding.journal import Clock, StageJournal
from rankguard.trackers.tensorboard_run import wait_for_later_name


class EventFiles:
    """Its journal has the sizes of the job's own files. It touches no others."""

    def __init__(self, writer: Any, clock: Clock) -> None:
        self._writer = writer
        self._folder = Path(writer.log_dir).absolute()
        self._journal = StageJournal(self._folder, "tensorboard", clock)
        self._sizes: dict[str, int] = {}  # of this process's files, as the journal has them
        self._has_written = True
        self._stop_watching = private.watch_writes(writer, self._note_write)
        for path in _files_of_this_process(self._folder):  # with those of an evaluation before the training
            self._note_size(path, 0)

    def before_save(self) -> None:
        if self._has_written:
            self._writer.flush()
            for name in list(self._sizes):
                with contextlib.suppress(FileNotFoundError):
                    self._note_size(self._folder / name, (self._folder / name).stat().st_size)
            self._has_written = False

    def rewind(self, time: int) -> None:
        self.before_save()
        if not self._journal.has_any_from(time):
            return
        self._writer.close()  # it opens a new file by itself, which a running TensorBoard reads from its start
        sizes = {name: 0 for name, _ in self._journal.entries()} | dict(self._journal.entries(before=time))
        for name, size in sizes.items():
            _cut(self._folder / name, size)
        self._journal.cut(time)
        self._sizes = {}
        wait_for_later_name(self._folder)

    def release(self) -> None:
        self._stop_watching()

    def _note_write(self) -> None:
        self._has_written = True
        for path in private.open_event_files(self._writer):
            if os.path.relpath(path, self._folder) not in self._sizes:
                self._note_size(path, 0)

    def _note_size(self, path: Path, size: int) -> None:
        name = os.path.relpath(path, self._folder)
        if self._sizes.get(name) != size:
            self._journal.append([name, size])
            self._sizes[name] = size


def move_writer(writer: Any, folder: str) -> None:
    """For a later process, whose script has opened a folder of its own and logged there what the first one did."""
    writer.close()
    own = Path(writer.log_dir)
    for path in _files_of_this_process(own):
        path.unlink()
    with contextlib.suppress(OSError):
        own.rmdir()
    writer.log_dir = folder


def _files_of_this_process(folder: Path) -> list[Path]:
    """In a container, an earlier process may have had the same id."""
    paths = folder.glob(f"events.out.tfevents.*.{socket.gethostname()}.{os.getpid()}.*")
    return [path for path in paths if path.stat().st_mtime >= psutil.Process().create_time()]


def _cut(path: Path, size: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not size:
            path.unlink()
        elif path.stat().st_size > size:
            os.truncate(path, size)
