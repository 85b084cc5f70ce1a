"""One process of a rank: its socket, its pipes, and its end."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence

from rankguard.launcher.logs.streams import PipeReader
from rankguard.launcher.logs.worker_output import OutputPipe
from rankguard.launcher.system.processes import kill_all, send_signal, session_members
from rankguard.launcher.workers.spawner import IdleProcess
from rankguard.proto import control_pb2 as pb
from rankguard.proto.frames import FrameBuffer, send_frame

_POLL_SECONDS = 0.02


class WorkerProcess:
    def __init__(
        self,
        idle: IdleProcess,
        stdout: OutputPipe,
        stderr: OutputPipe,
        on_report: Callable[[pb.Report], None],
    ) -> None:
        self.child = idle.child
        self._link = idle.link
        self._early_output = idle.output
        self.stdout = stdout
        self.stderr = stderr
        self._on_report = on_report
        self._frames = FrameBuffer(pb.Report)
        self.dismissed = False

    def begin(self, assignment: pb.Assignment, memory: list[int]) -> None:
        writers = []
        if self._early_output:
            for pipe, early in zip((self.stdout, self.stderr), self._early_output, strict=True):
                pipe.read_from(*early.hand_over())
        else:
            for pipe in (self.stdout, self.stderr):
                reader, writer = os.pipe()
                pipe.read_from(reader)
                writers.append(writer)
        self.send(assignment, writers + memory)
        for fd in writers:
            os.close(fd)
        self._reader = PipeReader(self._link.fileno(), self._received)

    def send(self, message: pb.Order | pb.Assignment, fds: list[int] | None = None) -> None:
        with contextlib.suppress(OSError):  # it is dead or frozen, and the controller will learn either
            send_frame(self._link, message, fds or ())

    def drain(self) -> None:
        self.stdout.drain()
        self.stderr.drain()

    def last_lines(self, *within_seconds: float) -> tuple[list[str], list[str]]:
        return self.stderr.tail.lines(*within_seconds), self.stdout.tail.lines(*within_seconds)

    def close(self) -> None:
        self._reader.stop()
        self._link.close()
        self.stdout.close()
        self.stderr.close()

    def _received(self, data: bytes) -> None:
        self.drain()  # what the worker printed before it reported must reach the console first
        for report in self._frames.feed(data):
            self._on_report(report)


async def end_processes(
    processes: Sequence[WorkerProcess], grace: Callable[[], float], number: int = signal.SIGTERM
) -> None:
    """Ends dismissed processes and their sessions: by that signal, then by SIGKILL after `grace()` seconds.

    The whole session gets the time, because a shell script dies at once and its Python may want to save.
    """
    children = [process.child for process in processes]
    began = time.monotonic()

    def any_alive() -> bool:
        return any(not child.exit.done() for child in children) or bool(session_members(children))

    try:
        if children and grace():
            living = session_members(children)
            send_signal(living, number)
            send_signal(living, signal.SIGCONT)
            while time.monotonic() - began < grace() and any_alive():
                await asyncio.sleep(_POLL_SECONDS)
        for child in children:
            child.kill()
        if children:
            await asyncio.to_thread(kill_all, lambda: session_members(children))
    finally:
        for process in processes:
            process.close()
