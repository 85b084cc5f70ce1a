"""Values that the script passes between its ranks, the same way under any framework."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from rankguard.errors import PeerFailed, UsageError
from rankguard.state.format.tree import ArrayCodec, Packed, Unpackable, pack, unpack
from rankguard.worker.comm.exchange import Share

T = TypeVar("T")


class _Monitor(Protocol):
    """What these collectives need of the worker's monitor."""

    rank: int
    in_object_collective: bool

    def check(self) -> None: ...


class ObjectCollectives:
    """`job.gather()` and `job.broadcast()`."""

    def __init__(self, monitor: _Monitor, arrays: ArrayCodec, share: Share) -> None:
        self._monitor = monitor
        self._arrays = arrays
        self._share = share

    def gather(self, value: T) -> list[T]:
        return [self._decode(data) for data in self._from_all(self._encode(value))]

    def broadcast(self, function: Callable[[], T]) -> T:
        if self._monitor.rank != 0:
            failure, result = self._decode(self._from_all(b"")[0])
            if failure:
                raise PeerFailed(f"rank 0 has failed: {failure}")
            return result  # type: ignore[no-any-return]
        try:
            data = self._encode(("", function()))
        except Exception as error:
            with contextlib.suppress(Exception):  # a broken link must not hide this error
                self._from_all(self._encode((f"{type(error).__name__}: {error}", None)))
            raise
        return self._decode(self._from_all(data)[0])[1]  # type: ignore[no-any-return]

    def _from_all(self, data: bytes) -> list[bytes]:
        self._monitor.check()
        self._monitor.in_object_collective = True
        try:
            return self._share(data)
        finally:
            self._monitor.in_object_collective = False

    def _encode(self, value: object) -> bytes:
        try:
            return pack(value, self._arrays).to_bytes()
        except Unpackable as error:
            raise UsageError(f"cannot send the value to other ranks: it{error.path} is {error.what}") from None

    def _decode(self, data: bytes) -> Any:
        return unpack(Packed.from_bytes(data), self._arrays)
