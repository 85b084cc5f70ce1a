"""One worker process's stdout or stderr: where its bytes go."""

import math
import os
import string
import time
from collections.abc import Callable
from pathlib import Path

from rankguard.launcher.config.options import Options
from rankguard.launcher.logs.console import STDERR, STDOUT
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.logs.lines import LineSplitter
from rankguard.launcher.logs.secondary_errors import UNCAUGHT, without_secondary_errors
from rankguard.launcher.logs.streams import OutputTail, PipeReader

_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
_BAR_SECONDS = 10.0  # between two lines for one progress bar, where the console is not a terminal


class OutputPipe:
    def __init__(
        self,
        stream: int,
        rank: int,
        folder: Path,
        options: Options,
        job_log: JobLog,
        supervised: Callable[[], bool],
        in_debugger: Callable[[], bool],
    ) -> None:
        output = options.output
        local_rank = options.layout.local_rank(rank)
        teed = output.tee.includes(local_rank, stream)
        redirected = teed or output.redirects.includes(local_rank, stream)
        template = string.Template(output.prefix_template)
        self._prefix = os.fsencode(
            template.safe_substitute(role_name=options.environment.role, rank=rank, local_rank=local_rank)
        )
        self._console_prefix = self._prefix if teed else b""
        self._in_debugger = in_debugger
        self._always_shown = options.shows(rank) and (teed or not redirected)
        self._hides_secondary_errors = stream == STDERR and (
            len(options.layout.ranks) > 1 or options.rendezvous.multi_host
        )
        self._supervised = supervised
        self._job_log = job_log
        self._console = job_log.console.streams[stream]
        self._filters = [os.fsencode(text) for text in output.filters[stream]]
        self._logs = [job_log.rank_logs[rank]]
        if redirected:
            self._logs.append(job_log.attempt_log(folder / f"{_NAMES[stream]}.log"))
        self._filtered_log = (
            job_log.attempt_log(folder.parent / f"filtered_{_NAMES[stream]}.log") if self._filters else None
        )
        self._lines = LineSplitter()
        self._last_drawn = b""
        self._drawn_at = time.monotonic()
        self._ends_a_line = True
        self._crashed_at = math.inf
        self.tail = OutputTail()

    @property
    def _shown(self) -> bool:
        return self._always_shown or self._in_debugger()

    def read_from(self, fd: int, earlier: bytes = b"") -> None:
        self._fd = fd
        self._reader = PipeReader(fd, self._feed, self._is_ahead_of_the_disk)
        if earlier:
            self._feed(earlier)

    def drain(self) -> None:
        self._reader.drain()

    def crashed_for(self) -> float:
        """Seconds since an uncaught exception was printed, or a negative number."""
        return time.monotonic() - self._crashed_at

    def show_unfinished(self) -> None:
        """Call it a few times a second. A terminal shows bars and prompts; anything else gets a rare line of a bar."""
        if not (self._shown and self._job_log.show_workers):
            return
        terminal = self._console.is_terminal
        is_prompt = self._in_debugger()
        if is_prompt and terminal and not self._console.has_unfinished_line:  # another line has taken its place
            self._last_drawn = b""
        due = terminal or is_prompt or (self._lines.redrawn and time.monotonic() - self._drawn_at > _BAR_SECONDS)
        if due and (text := self._lines.unfinished) != self._last_drawn and text.strip():
            self._last_drawn = text
            self._drawn_at = time.monotonic()
            if terminal:
                self._console.draw(self._console_prefix + _as_utf8(text))
            else:
                self._show(text + b"\n")

    def close(self) -> None:
        self._reader.stop()
        if not self._ends_a_line:
            self._feed(b"\n")
        self._pass_on(self._lines.close())
        os.close(self._fd)

    def _is_ahead_of_the_disk(self) -> bool:
        return any(log and log.is_catching_up() for log in (*self._logs, self._filtered_log))

    def _feed(self, data: bytes) -> None:
        self._ends_a_line = data.endswith(b"\n")
        self.tail.add(data)
        if b"]: Traceback (" in data and UNCAUGHT.search(data):
            self._crashed_at = time.monotonic()
        for log in self._logs:
            log.write(data)
        if self._shown or self._filters:
            self._pass_on(self._lines.feed(data))

    def _pass_on(self, lines: bytes) -> None:
        if not lines:
            return
        self._last_drawn = b""
        if self._filtered_log is not None:
            kept = (line for line in lines.splitlines(keepends=True) if any(text in line for text in self._filters))
            self._filtered_log.write(b"".join(self._prefix + line for line in kept))
        if self._shown and self._job_log.show_workers:
            self._show(without_secondary_errors(lines, self._supervised()) if self._hides_secondary_errors else lines)

    def _show(self, lines: bytes) -> None:
        if lines and (prefix := self._console_prefix):
            lines = prefix + lines[:-1].replace(b"\n", b"\n" + prefix) + b"\n"
        if lines:
            self._console.show(_as_utf8(lines))


def _as_utf8(data: bytes) -> bytes:
    return data.decode(errors="replace").encode()
