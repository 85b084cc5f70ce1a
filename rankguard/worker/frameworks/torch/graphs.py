"""The process's CUDA graphs. Each holds its tensors' addresses, and some hold collectives.

torch counts no replay of those, and NCCL's abort waits until they are freed.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rankguard.common.replacing import replacing


class Graphs:
    """A process has one."""

    def __init__(self, collectives_begun: Callable[[], int]) -> None:
        self.replays = 0  # of graphs with collectives
        self.capture_start = threading.Lock()  # a CUDA call of another thread spoils a capture
        self._collectives_begun = collectives_begun
        self._begun_before_capture: int | None = None
        self._all: weakref.WeakSet[Any] = weakref.WeakSet()
        self._with_collectives: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def is_capturing(self) -> bool:
        return self._begun_before_capture is not None

    def exist(self) -> bool:
        return bool(self._all)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        kind = torch.cuda.CUDAGraph
        watchers: dict[str, Any] = {"capture_begin": self._begin, "capture_end": self._end, "replay": self._replay}
        with replacing(kind, **{name: _method(watcher, getattr(kind, name)) for name, watcher in watchers.items()}):
            yield

    def free(self) -> bool:
        """Returns whether there were any. They can never be replayed on a new communicator."""
        graphs = list(self._with_collectives)
        self._with_collectives.clear()
        for graph in graphs:
            graph.reset()
        if graphs and "torch._inductor.cudagraph_trees" in sys.modules:  # or the compiler would replay its own
            torch.compiler.reset()
        return bool(graphs)

    def _begin(self, begin: Callable[..., None], graph: object, *args: object, **kwargs: object) -> None:
        with self.capture_start:
            begin(graph, *args, **kwargs)
            self._begun_before_capture = self._collectives_begun()

    def _end(self, end: Callable[..., None], graph: object) -> None:
        try:
            end(graph)
        finally:
            self._all.add(graph)
            if self._begun_before_capture not in (None, self._collectives_begun()):
                self._with_collectives.add(graph)
            self._begun_before_capture = None

    def _replay(self, replay: Callable[..., None], graph: object) -> None:
        if graph in self._with_collectives:
            self.replays += 1
        replay(graph)


def _method(watcher: Callable[..., None], original: Callable[..., None]) -> Callable[..., None]:
    return lambda graph, *args, **kwargs: watcher(original, graph, *args, **kwargs)
