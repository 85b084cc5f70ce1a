"""A standby's own side: it starts the tracer, waits for the assignment, and then becomes a normal worker."""

import _thread
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from rankguard.faults.classify import PACKAGE_PATH
from rankguard.launcher.bootstrap.standby import tracer
from rankguard.proto import control_pb2 as pb
from rankguard.proto import standby
from rankguard.proto.frames import receive_frame

_SIGNAL = signal.SIGURG  # ignored by default, so one that comes late does no harm
_WAKE_SECONDS = 0.2
_TRACER = f"import sys; sys.path.append(sys.argv.pop(1)); from {tracer.__name__} import main; main()"


class StandbyProcess:
    """It implements `Standby`. `apply` gives the process an assignment, and the descriptors that came with it."""

    def __init__(
        self,
        assignment: pb.Assignment,
        link_fd: int,
        log_fd: int,
        apply: Callable[[pb.Assignment, list[int]], None],
    ) -> None:
        self.assignment = assignment
        self.has_rank = False
        self.guards = contextlib.ExitStack()  # closed before the callbacks run
        self._link_fd = link_fd
        self._log_fd = log_fd
        self._apply = apply
        self._pid = os.getpid()
        self._main_thread = threading.get_ident()
        self._until_rank = threading.Lock()
        self._until_rank.acquire()
        self._once = threading.Lock()  # the signal handler may run between any two lines
        self._callbacks: list[Callable[[], None]] = []
        self._unguarded: set[int] = set()
        self._has_waited = False

    def start(self, temporary_folder: str, temporary_mark: str) -> None:
        """Returns once the tracer is at work. If there can be none, it waits for the rank."""
        standby.set_current(self)
        self.guards.callback(_restore_handler, self._on_signal, signal.signal(_SIGNAL, self._on_signal))
        reader, writer = os.pipe()
        arguments = [str(Path(PACKAGE_PATH).parent), str(self._pid), str(self._link_fd)]
        command = [sys.executable, "-I", "-S", "-c", _TRACER, *arguments, temporary_folder, temporary_mark]
        streams = [(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_DUP2, self._log_fd, 2)]
        with self.unguarded():
            os.waitpid(os.posix_spawn(command[0], command, os.environ, file_actions=streams), 0)
        os.close(writer)
        with os.fdopen(reader, "rb", buffering=0) as answers:
            is_traced = answers.read(1) == b"."
            _thread.start_new_thread(self._listen, ())  # `threading` would show it to the script
            if not (is_traced and answers.read(1)):
                self._wait(f"it does not run ahead, since {answers.readall().decode() or 'its tracer has failed'}")

    def await_rank(self, reason: str = "needs its rank") -> None:
        self._wait("" if self.has_rank else f"the script {reason}{_place()}")

    def when_assigned(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if standby.current() is None:  # the signal handler has run since the caller asked
            self._run_callbacks()

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._unguarded:
            yield
            return
        self._unguarded.add(thread)
        _tell_tracer(unguarded=True)
        try:
            yield
        finally:
            _tell_tracer(unguarded=False)
            self._unguarded.discard(thread)
            if self.has_rank:
                self._wait("")

    @property
    def is_guarded(self) -> bool:
        """Whether the calling thread is."""
        return not self.has_rank and threading.get_ident() not in self._unguarded and os.getpid() == self._pid

    def stop_if_guarded(self, reason: str) -> None:
        if self.is_guarded:
            self.await_rank(reason)

    def give_up(self, reason: str) -> NoReturn:
        """Exits with no exit handler. The agent is told first, since a large process is slow to end."""
        with contextlib.suppress(OSError):
            socket.socket(fileno=self._link_fd).shutdown(socket.SHUT_WR)
            self._log(f"has ended: {reason}")
        os._exit(0)

    def _wait(self, reason: str) -> None:
        if not self.has_rank:
            if not self._has_waited:
                self._has_waited = True
                self._log(f"waits for a rank: {reason}")
            with self._until_rank:
                pass
        if threading.get_ident() == self._main_thread and standby.current() and self._once.acquire(blocking=False):
            standby.set_current(None)
            self.guards.close()
            os.close(self._log_fd)
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        with contextlib.ExitStack() as calls:  # all run, even if one raises
            while self._callbacks:
                calls.callback(self._callbacks.pop())

    def _on_signal(self, number: int, frame: object) -> None:
        if self.has_rank and self._main_thread not in self._unguarded:
            self._wait("")

    def _listen(self) -> None:
        try:
            link = socket.socket(fileno=self._link_fd)
            link.recv(1, socket.MSG_PEEK)  # the tracer leaves when this call has found a byte
            assignment, fds = receive_frame(link, pb.Assignment)
            link.detach()
            self._apply(assignment, fds)
        except BaseException as error:
            os._exit(0 if isinstance(error, ConnectionError) else 1)
        self.has_rank = True
        _thread.interrupt_main(_SIGNAL)  # this only calls the handler; a real signal could break a native call
        self._until_rank.release()
        if self._callbacks:
            time.sleep(_WAKE_SECONDS)
            if standby.current():  # the main thread is asleep
                signal.pthread_kill(self._main_thread, _SIGNAL)

    def _log(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._log_fd, f"the standby, process {self._pid}, {text}\n".encode(errors="backslashreplace"))


def _restore_handler(ours: object, earlier: "signal._HANDLER") -> None:
    if signal.getsignal(_SIGNAL) == ours:
        signal.signal(_SIGNAL, earlier)


def _tell_tracer(unguarded: bool) -> None:
    with contextlib.suppress(OSError):
        os.lseek(tracer.UNGUARDED_FD, unguarded, os.SEEK_SET)


def _place() -> str:
    """The innermost line that is neither ours, a framework's nor the standard library's."""
    skipped = (PACKAGE_PATH, "<")
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_library = package in sys.stdlib_module_names or package in ("torch", "jax")
        if not (frame.f_code.co_filename.startswith(skipped) or is_library):
            return f" ({frame.f_code.co_filename}:{frame.f_lineno})"
    return ""
