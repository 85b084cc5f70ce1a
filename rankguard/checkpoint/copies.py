"""A copy of the shared state at one mark, and its ways to another rank or to the agent's memory."""

import json
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankguard.checkpoint.image import Contents, SavedState
from rankguard.checkpoint.leaves import FOLLOWS_DONOR, Effect, Leaves, apply_effect, effect_digest
from rankguard.checkpoint.slots import Moment, Slots, read_at, write_at
from rankguard.checkpoint.tree import Packed, Raw, pack, unpack
from rankguard.proto import control_pb2 as pb

_LENGTH = struct.Struct("<Q")

Mover = Callable[[Sequence[Raw]], None]


@dataclass
class Copy:
    mark: int
    step: int
    loop: int
    items: dict[str, Packed]
    digests: dict[str, int]
    compared: list[str]  # the items that must be equal on all ranks
    effect: Effect  # of the update that led to the mark, on this rank's own state
    portable: bool  # False if such effects are known to differ between ranks
    follows: Leaves
    exports: dict[str, Any]  # as in Contents

    @classmethod
    def of_saved(cls, state: SavedState, leaves: Leaves) -> "Copy":
        """It views the images, which stay as they are until all ranks have resumed."""
        contents, items = state.contents, state.items()
        return cls(
            mark=contents.mark,
            step=contents.step,
            loop=contents.loop,
            items=items,
            digests={key: packed.digest() for key, packed in items.items()},
            compared=contents.compared,
            effect={},
            portable=True,
            follows={name: data for name, data in leaves.items() if name.startswith(FOLLOWS_DONOR)},
            exports=contents.exports,
        )

    def contents(self, world_size: int) -> Contents:
        return Contents(self.mark, self.step, self.loop, world_size, self.compared, self.exports)

    def detach(self) -> None:
        for packed in self.items.values():
            packed.detach()

    def own_state(self, slots: Slots) -> Leaves:
        """A rank's own state at this mark, even if it missed the update."""
        moment, leaves = slots.read(self.mark)
        if moment is Moment.VOTE:
            leaves = apply_effect(leaves, self.effect)
        return leaves if moment is Moment.TOP else leaves | self.follows

    def summary(self) -> pb.Copy:
        return pb.Copy(
            mark=self.mark,
            step=self.step,
            digests={key: self.digests[key] for key in self.compared},
            effect=effect_digest(self.effect) if self.portable else None,
        )

    def write(self, move: Mover) -> None:
        """Three parts, each of a size that the one before gave: a length, a manifest, the raw bytes."""
        parts = [
            pack({name: value for name, value in vars(self).items() if name != "items"}),
            *self.items.values(),
        ]
        layout = [[part.skeleton, [len(buffer) for buffer in part.buffers]] for part in parts]
        manifest = json.dumps([list(self.items), layout]).encode()
        move([_raw(_LENGTH.pack(len(manifest)))])
        move([_raw(manifest)])
        move([buffer for part in parts for buffer in part.buffers])

    @classmethod
    def read(cls, move: Mover) -> "Copy":
        move([length := np.empty(_LENGTH.size, np.uint8)])
        move([manifest := np.empty(_LENGTH.unpack(length.tobytes())[0], np.uint8)])
        keys, layout = json.loads(manifest.tobytes())
        parts = [Packed(skeleton, [np.empty(size, np.uint8) for size in sizes]) for skeleton, sizes in layout]
        move([buffer for part in parts for buffer in part.buffers])
        return cls(items=dict(zip(keys, parts[1:], strict=True)), **unpack(parts[0]))


class Handover:
    """Agent-owned memory, in which a stuck process leaves its copies for its successor."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._offset = 0

    def put(self, copies: Sequence[Copy]) -> None:
        self.clear()
        self._offset = _LENGTH.size
        for copy in copies:
            copy.write(self._mover(write_at))
        os.pwrite(self._fd, _LENGTH.pack(len(copies)), 0)  # last, so that a kill before it leaves none

    def get(self) -> list[Copy]:
        (count,) = _LENGTH.unpack(os.pread(self._fd, _LENGTH.size, 0) or bytes(_LENGTH.size))
        self._offset = _LENGTH.size
        return [Copy.read(self._mover(read_at)) for _ in range(count)]

    def clear(self) -> None:
        os.ftruncate(self._fd, 0)

    def _mover(self, transfer: Callable[[int, memoryview, int], None]) -> Mover:
        def move(buffers: Sequence[Raw]) -> None:
            for buffer in buffers:
                transfer(self._fd, buffer.data, self._offset)
                self._offset += len(buffer)

        return move


def holdings(copies: Sequence[Copy], slots: Slots) -> pb.Ready:
    moments = slots.scan()
    return pb.Ready(
        copies=[copy.summary() for copy in copies],
        own_marks=[mark for mark, moment in moments.items() if moment is not Moment.VOTE],
        voted_marks=[mark for mark, moment in moments.items() if moment is Moment.VOTE],
    )


def _raw(data: bytes) -> Raw:
    return np.frombuffer(bytearray(data), np.uint8)
