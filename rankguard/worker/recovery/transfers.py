"""Moves shared state from donors to the ranks that lack it, and checks that it arrives as it was.

The structure and the small buffers go first. The receiver asks for the large ones when it loads them, since only then
it has the tensors that they go into, and knows which it holds already. A thread of the donor answers meanwhile.
All of that goes through host memory. Under NCCL, `device_transfers` brings what belongs on a device.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np
import xxhash

from rankguard.errors import PeerConnectionError
from rankguard.state.format.device_buffer import fetched, in_host_memory
from rankguard.state.format.tree import Raw, hash_of, new_buffer
from rankguard.state.memory.copies import StateCopy
from rankguard.worker.comm.peers import PeerConnection, Peers

_CHUNK_BYTES = 512 << 10  # it is hashed while it is still in the processor's cache
_CHECKSUM_BYTES = 8
_DONE = b""

_Sizes = dict[str, dict[int, int]]  # of buffers, by item and index


class Transfers:
    """A rank's, in one generation."""

    copy: StateCopy

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._receivers: list[PeerConnection] = []
        self._lacking: dict[PeerConnection, _Sizes] = {}  # by donor
        self._on_whole: Callable[[], None] | None = None

    def send_outline(self, copy: StateCopy, parts: Collection[int], receiver: int) -> None:
        connection = self._peers.sender_to(receiver)
        offered = copy.only(parts)
        sizes = {
            key: [(index, len(packed.buffers[index])) for index in large]
            for key, packed in offered.items.items()
            if (large := packed.large())
        }
        offered.without_large().write(partial(_send_checked, connection))
        connection.send_message(json.dumps(sizes).encode())
        if sizes:
            self._receivers.append(connection)

    def receive_outline(self, donor: int) -> StateCopy:
        """Its large buffers are empty."""
        connection = self._peers.receiver_from(donor)
        copy = StateCopy.read(partial(_receive_checked, connection))
        if sizes := json.loads(connection.receive_message()):
            self._lacking[connection] = {key: dict(pairs) for key, pairs in sizes.items()}
        return copy

    def begin(self, copy: StateCopy, on_whole: Callable[[], None]) -> None:
        """`copy` is this rank's, made of its own parts and the outlines."""
        self.copy = copy
        self._on_whole = on_whole
        for connection in self._receivers:
            self._peers.serve(connection, partial(_donate, copy, connection))
        if not self._lacking:
            self.finish_receiving()

    def lacking(self) -> _Sizes:
        merged: _Sizes = {}
        for sizes in self._lacking.values():
            for key, of_item in sizes.items():
                merged[key] = merged.get(key, {}) | of_item
        return merged

    def note_fetched(self, key: str, index: int, buffer: Raw) -> None:
        """It has come another way."""
        self.copy.items[key].buffers[index] = buffer
        for sizes in self._lacking.values():
            sizes.get(key, {}).pop(index, None)

    def lacks(self, key: str) -> bool:
        return any(sizes.get(key) for sizes in self._lacking.values())

    def fetch(self, key: str, weights: Mapping[int, Raw], allocate: Callable[[int], Raw], in_place: bool) -> None:
        """Completes an item. `weights` view the buffers that a load overwrites. With `in_place`, the copy may too."""
        packed = self.copy.items[key]
        for connection, lacking in self._lacking.items():
            wanted = []
            for index, size in lacking.pop(key, {}).items():
                own = weights.get(index)
                if own is not None and index in packed.recalled and hash_of(own) == packed.hashes[index]:
                    packed.buffers[index] = own if in_place else fetched(own).copy()
                else:
                    packed.buffers[index] = own if in_place and isinstance(own, np.ndarray) else allocate(size)
                    wanted.append(index)
            if wanted:
                connection.send_message(json.dumps([key, wanted]).encode())
            for index in wanted:
                found = _receive_hashed(connection, [packed.buffers[index]])
                if packed.is_of_device(index):
                    found = hash_of(packed.buffers[index], of_device=True)
                if found != packed.hashes[index]:
                    raise PeerConnectionError(f"{key!r} has arrived with other bytes than its donor had")

    def finish_receiving(self) -> None:
        """Fetches what no load has asked for, so that this rank can donate after another fault."""
        for key in self.copy.items:
            self.fetch(key, {}, new_buffer, in_place=False)
        for connection in self._lacking:
            connection.send_message(_DONE)
            connection.receive_message()  # the donor has found that its recalled hashes hold
        self._lacking = {}
        if self._on_whole:
            self._on_whole()
            self._on_whole = None

    def finish_donating(self) -> None:
        """The script may then change what the copy views."""
        self._peers.await_served()


def _donate(copy: StateCopy, connection: PeerConnection) -> None:
    """A receiver goes by recalled hashes, so they are checked while it hashes its own weights.

    If one is wrong, the next generation compares new hashes, which tells a script's write from a flipped bit.
    """
    for key, packed in copy.items.items():
        if any(hash_of(packed.buffers[at], packed.is_of_device(at)) != packed.hashes[at] for at in packed.recalled):
            raise PeerConnectionError(f"a frozen weight of {key!r} has changed unnoticed, so the repair starts over")
    while (request := connection.receive_message()) != _DONE:
        key, wanted = json.loads(request)
        buffers = copy.items[key].buffers
        connection.send(in_host_memory([buffers[index] for index in wanted]))
    connection.send_message(_DONE)


def _send_checked(connection: PeerConnection, buffers: Sequence[Raw]) -> None:
    checksum = xxhash.xxh3_64()
    for chunk in in_host_memory(buffers):
        checksum.update(chunk.data)
        connection.send([chunk])
    connection.send([np.frombuffer(checksum.digest(), np.uint8)])


def _receive_checked(connection: PeerConnection, buffers: Sequence[Raw]) -> None:
    found = _receive_hashed(connection, buffers)
    checksum = new_buffer(_CHECKSUM_BYTES)
    connection.receive([checksum])
    if found != int.from_bytes(checksum.tobytes()):
        raise PeerConnectionError("the state has arrived with other bytes than its donor had")


def _receive_hashed(connection: PeerConnection, buffers: Sequence[Raw]) -> int:
    checksum = xxhash.xxh3_64()
    for buffer in buffers:
        for start in range(0, len(buffer), _CHUNK_BYTES):
            chunk = buffer[start : start + _CHUNK_BYTES]
            connection.receive([chunk])
            checksum.update(chunk.data)
    return checksum.intdigest()
