"""The blocking work on a log's file. Appends from two hosts can overwrite each other on NFS, so a file has one writer.

A launcher holds a shared log by a hidden claim file with its name. One that takes the log from another puts a copy in
its place, so the other, which may be cut off and still running, no longer reaches it. A launcher that does not hold the
log writes a file of its own under `hosts`.
"""

import contextlib
import json
import os
import shutil
from pathlib import Path

from rankguard.launcher.logs.file_names import HOSTS_FOLDER, host_file, host_files, is_start


class Appender:
    """For a file that no other launcher writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd: int | None = None

    @property
    def is_active(self) -> bool:
        """Whether `poll` and `close` have anything to do."""
        return self._fd is not None

    def open(self) -> None:
        if self._fd is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._fd = open_to_append(self.path)

    def append(self, data: bytes) -> None:
        self.open()
        assert self._fd is not None
        _write(self._fd, data)

    def poll(self) -> None:
        """Called about once a second. There are such files for each attempt, so none stays open."""
        if self.path.is_file() or self.path == Path(os.devnull):  # the reader of a pipe would see its end
            self._close_file()

    def close(self) -> None:
        self._close_file()

    def _close_file(self) -> None:
        fd = self._fd
        self._fd = None
        if fd is not None:
            os.close(fd)


class SharedAppender(Appender):
    def __init__(self, path: Path, launcher: str) -> None:
        super().__init__(path)
        self._launcher = launcher
        self._claim = path.with_name(f".{path.name}.writer")
        self._host_file = host_file(path, launcher)

    @property
    def is_active(self) -> bool:
        return True

    def open(self) -> None:
        """Only if no other launcher holds the log."""
        if self._fd is None:
            self._claim_if_free()
            if self._holder() == self._launcher:
                self._fd = open_to_append(self.path)
                self._note_opened()

    def take_over(self) -> None:
        self._let_go_if_replaced()
        self.open()
        if self._fd is None:
            holder = self._holder()
            self._replace(self._claim, self._launcher)
            try:
                self._put_copy_in_place()
            except OSError:
                self._replace(self._claim, holder)
                raise
            self.open()

    def append(self, data: bytes) -> None:
        if not (self._fd is not None and self._appends(data)):
            self.open()
            if not (self._fd is not None and self._appends(data)):
                self._append_to_host_file(data)

    def poll(self) -> None:
        pass

    def close(self) -> None:
        if self._fd is not None:
            self._close_file()  # first, since NFS sends the last bytes then
            if self._holder() == self._launcher:
                self._claim.unlink(missing_ok=True)

    def _claim_if_free(self) -> None:
        try:
            claim = self._claim.open("x")
        except FileExistsError:
            return
        try:
            with claim:
                claim.write(self._launcher)
        except OSError:
            self._claim.unlink()  # with no name, it would keep everyone out
            raise

    def _note_opened(self) -> None:
        pass

    def _appends(self, data: bytes) -> bool:
        """False if the log has been taken over or removed, so that nobody would find the bytes."""
        assert self._fd is not None
        try:
            _write(self._fd, data)
        except OSError:
            if not self._let_go_if_replaced():
                raise
        self._let_go_if_replaced()
        return self._fd is not None

    def _let_go_if_replaced(self) -> bool:
        if self._fd is None:
            return False
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self._fd), self.path.stat()):
                return False
        with contextlib.suppress(OSError):
            self._close_file()
        return True

    def _append_to_host_file(self, data: bytes) -> None:
        self._host_file.parent.mkdir(exist_ok=True)
        fd = open_to_append(self._host_file)
        try:
            _write(fd, data)
        finally:
            os.close(fd)  # NFS shows other hosts what was written before a close

    def _put_copy_in_place(self) -> None:
        if not (path := self.path.resolve()).is_file():
            return
        draft = self._draft_of(path)
        try:
            with path.open("rb") as old, draft.open("wb") as new:
                shutil.copymode(path, draft)
                shutil.copyfileobj(old, new)
                new.flush()
                if self._holder() != self._launcher:  # a third has come since, and may be writing to its own copy
                    return
                draft.replace(path)
                shutil.copyfileobj(old, new)  # what its writer has added meanwhile
        finally:
            draft.unlink(missing_ok=True)

    def _holder(self) -> str:
        with contextlib.suppress(FileNotFoundError):
            return self._claim.read_text(errors="replace")
        return ""

    def _replace(self, path: Path, text: str) -> None:
        draft = self._draft_of(path)
        draft.write_text(text)
        draft.replace(path)

    def _draft_of(self, path: Path) -> Path:
        return path.with_name(f".{path.name}.{self._launcher}.partial")


class MergingAppender(SharedAppender):
    """While it holds the log, it adds to it the lines that launchers have put in their own files."""

    def __init__(self, path: Path, launcher: str) -> None:
        super().__init__(path, launcher)
        self._merged_file = path.parent / HOSTS_FOLDER / f".{path.name}.merged"
        self._merged: dict[str, int] = {}  # bytes, by file
        self._merges_own_start = True

    def leave_out_own_start(self) -> None:
        """For when another launcher has written this launch's start."""
        self._merges_own_start = False

    def poll(self) -> None:
        if self._fd is None:
            return
        own_last = sorted(host_files(self.path), key=lambda path: (path == self._host_file, path))
        merged = self._merged.copy()
        for path in own_last:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                self._merge(path)
        if self._fd is not None and self._merged != merged:
            self._replace(self._merged_file, json.dumps(self._merged))

    def close(self) -> None:
        if self._fd is None and self._host_file.exists():
            self.open()  # the holder may have gone first
        try:
            self.poll()
        finally:
            super().close()

    def _note_opened(self) -> None:
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            self._merged = {name: int(size) for name, size in json.loads(self._merged_file.read_text()).items()}
        self.poll()

    def _merge(self, path: Path) -> None:
        done = self._merged.get(path.name, 0)
        if self._fd is None or path.stat().st_size <= done:
            return
        with path.open("rb") as file:
            file.seek(done)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                # A launch's second start, if it came late, would read as a new launch.
                is_wanted = not is_start(line) or (path == self._host_file and self._merges_own_start)
                if is_wanted and not self._appends(line):
                    return
                done += len(line)
                self._merged[path.name] = done


def open_to_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def _write(fd: int, data: bytes) -> None:
    written = 0
    try:
        while written < len(data):
            written += os.write(fd, data[written:])
    except OSError:
        if torn := written - (data.rfind(b"\n", 0, written) + 1):
            with contextlib.suppress(OSError):  # half a line would spoil the next one too
                os.ftruncate(fd, os.fstat(fd).st_size - torn)
        raise
