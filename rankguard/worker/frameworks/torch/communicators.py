"""Makes and aborts NCCL's communicators. Both can block for good, so both run in threads that may be left behind."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rankguard.worker.frameworks.torch import private

R = TypeVar("R")

_POLL_SECONDS = 0.005
_ABORT_AGAIN_SECONDS = 0.5


class Communicators:
    """Those of one generation. A `backend` is torch's object for NCCL inside one process group."""

    def __init__(self, device: Callable[[], torch.device]) -> None:
        self._device = device
        self._is_aborted = False
        self._is_closing = threading.Event()
        self._aborts: dict[int, threading.Thread] = {}  # by the backend's id

    def create(self, creator: Callable[..., R], *arguments: object) -> R:
        """nccl2 makes its communicator as the backend is created."""
        return self._unless_aborted(lambda: creator(*arguments))

    def connect(self, backend: Any) -> None:
        """The old backend makes it in the first collective, where the script would wait for a dead peer for ever."""

        def first_collective() -> Any:
            private.start_all_reduce(backend, torch.zeros(1, device=self._device()))
            return backend

        self._unless_aborted(first_collective)

    def abort(self, backends: Iterable[Any]) -> None:
        """Returns at once. Each gets a thread, since an abort waits for the kernels of the other groups too."""
        self._is_aborted = True
        for backend in backends:
            if id(backend) not in self._aborts:
                self._aborts[id(backend)] = _start("rankguard-nccl-abort", self._keep_aborting, backend)

    def wait_until_aborted(self) -> None:
        """For the main thread, which makes no further communicator. It may wait for good."""
        self._is_closing.set()
        for thread in list(self._aborts.values()):
            thread.join()

    def _keep_aborting(self, backend: Any) -> None:
        """An abort misses a communicator that the main thread is still making."""
        _abort(backend)
        while not self._is_closing.wait(_ABORT_AGAIN_SECONDS):
            _abort(backend)
        _abort(backend)

    def _unless_aborted(self, make: Callable[[], R]) -> R:
        made: Future[R] = Future()
        device = self._device()

        def run() -> None:
            try:
                torch.get_device_module(device).set_device(device)
                backend = make()
            except Exception as error:
                made.set_exception(error)
                return
            if self._is_aborted:  # it is in no group yet, so no other abort reaches it
                _abort(backend)
            made.set_result(backend)

        _start("rankguard-nccl-connect", run)
        while not (self._is_aborted or made.done()):
            wait([made], _POLL_SECONDS)
        if not made.done():
            raise dist.DistBackendError("NCCL communicator was aborted while it was being made")
        return made.result()


def _abort(backend: Any) -> None:
    # If it fails, the device stays busy, and this process is replaced without blame.
    with contextlib.suppress(RuntimeError):
        backend.abort()


def _start(name: str, function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name=name, daemon=True)
    thread.start()
    return thread
