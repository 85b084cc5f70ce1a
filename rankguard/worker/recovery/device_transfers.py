"""Moves the large buffers that belong on a device from several donors' devices to a receiver's, over the new group.

NCCL needs both ends to make their calls in one order, with nothing of the script's in between. So this is no service
that a receiver may ask for at any time: all ranks come here once, just before their last load.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rankguard.errors import PeerConnectionError
from rankguard.proto import control_pb2 as pb
from rankguard.state.format.hashing import hashes_of
from rankguard.state.format.tree import Raw
from rankguard.state.memory.copies import StateCopy
from rankguard.worker.comm.peers import PeerConnection, Peers
from rankguard.worker.frameworks.interface import DeviceLink, Message
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.destinations import BufferId, Destinations
from rankguard.worker.recovery.transfers import Transfers

PIECE_BYTES = 16 << 20  # donors share a larger buffer
BATCH_BYTES = 64 << 20  # between two ranks; a donor whose copy is on the host needs that much of its device
_BATCH_PIECES = 64


class Piece(NamedTuple):
    key: str
    number: int  # of the buffer
    start: int
    stop: int


class DeviceTransfers:
    """A rank's, in one generation. What it leaves out, `Transfers` fetches."""

    def __init__(
        self,
        link: DeviceLink,
        peers: Peers,
        rank: int,
        plan: Iterable[pb.Transfer],
        transfers: Transfers,
        earlier: Sequence[StateCopy],
    ) -> None:
        """`earlier` are the copies that this rank has kept, and that the job needs if the donors die."""
        self._earlier = earlier
        self._copy = transfers.copy
        self._link = link
        self._peers = peers
        self._rank = rank
        self._transfers = transfers
        pairs = ((donor, entry.receiver) for entry in plan for donor in (entry.donor, *entry.other_donors))
        self._pairs = sorted(pair for pair in pairs if rank in pair)  # in one order, so no rank waits in a circle

    @property
    def awaited(self) -> dict[str, dict[int, int]]:
        """The sizes of the buffers that this rank lacks and that can come this way, by item and index."""
        awaited: dict[str, dict[int, int]] = {}
        for key, sizes in self._transfers.lacking().items():
            for index, size in sizes.items():
                if self._copy.items[key].device_type(index) == self._link.device_type:
                    awaited.setdefault(key, {})[index] = size
        return awaited

    def run(self, protected: Protected) -> None:
        """All ranks call it, with the world group connected. The copy gets a buffer only once its hash holds."""
        if awaited := self.awaited:
            self._detach_earlier()
        destinations = Destinations(self._link, protected, self._copy, awaited)
        rows = self._peers.exchange([bool(destinations.to_fill), self._peers.encrypts_state])
        receives, encrypts = zip(*rows, strict=True)
        if any(encrypts):  # NCCL cannot do that
            return
        if pairs := [(donor, receiver) for donor, receiver in self._pairs if receives[receiver]]:
            batches = self._agree_on_batches(pairs, destinations.to_fill)
            # NCCL and torch count open batches by thread, and an error leaves one open for good.
            self._peers.run_in_thread(lambda: self._move(batches))
        found = hashes_of(list(destinations.to_fill.values()))
        for (key, index), digest in zip(destinations.to_fill, found, strict=True):
            if digest != self._copy.items[key].hashes[index]:
                raise PeerConnectionError(f"{key!r} has arrived with other bytes than its donor had")
        for (key, index), buffer in destinations.chosen.items():
            self._transfers.note_fetched(key, index, buffer)

    def _detach_earlier(self) -> None:
        """They may view the tensors that are about to get other bytes."""
        lacking = self._transfers.lacking()
        for copy in self._earlier:
            for key, packed in copy.items.items():
                if key in lacking or copy.digests[key] != self._copy.digests.get(key):
                    packed.detach()

    def _agree_on_batches(
        self, pairs: Sequence[tuple[int, int]], to_fill: Mapping[BufferId, Raw]
    ) -> list[list[Message]]:
        """Each donor says which bytes it has, and the receiver then gives each its share."""
        items = self._copy.items
        connections: dict[tuple[int, int], PeerConnection] = {}
        offers: dict[int, set[BufferId]] = {}
        for donor, receiver in pairs:
            if donor == self._rank:
                connection = self._peers.sender_to(receiver)
                held = [(key, index, packed.hashes[index]) for key, packed in items.items() for index in packed.large()]
                connection.send_message(json.dumps(held).encode())
            else:
                connection = self._peers.receiver_from(donor)
                offers[donor] = {
                    (key, index)
                    for key, index, digest in json.loads(connection.receive_message())
                    if (key, index) in to_fill and digest == items[key].hashes[index]
                }
            connections[donor, receiver] = connection

        shares = share_out({name: len(buffer) for name, buffer in to_fill.items()}, offers)
        by_pair = []
        for (donor, receiver), connection in connections.items():
            if donor == self._rank:
                pieces = json.loads(connection.receive_message())
                spans = [items[key].buffers[index][start:stop] for key, index, start, stop in pieces]
                messages = [Message(receiver, True, span) for span in spans]
            else:
                connection.send_message(json.dumps(shares[donor]).encode())
                spans = [to_fill[key, index][start:stop] for key, index, start, stop in shares[donor]]
                messages = [Message(donor, False, span) for span in spans]
            by_pair.append(_in_batches(messages))
        # Both ends cut a pair's messages alike, so each rank's nth batch meets the nth of all its peers.
        return [[message for batch in nth for message in batch] for nth in zip_longest(*by_pair, fillvalue=())]

    def _move(self, batches: Iterable[Sequence[Message]]) -> None:
        for batch in batches:
            self._peers.check_open()
            self._link.move(batch)
        self._peers.check_open()  # an aborted batch leaves garbage, and raises nothing


def share_out(sizes: Mapping[BufferId, int], offers: Mapping[int, Collection[BufferId]]) -> dict[int, list[Piece]]:
    """By donor. Each piece goes to the one that has the least to send so far, starting with those that few have."""
    holders = {name: [donor for donor, offered in offers.items() if name in offered] for name in sizes}
    shares: dict[int, list[Piece]] = defaultdict(list)
    load: Counter[int] = Counter()
    for name in sorted(sizes, key=lambda name: len(holders[name])):
        for start in range(0, sizes[name], PIECE_BYTES):
            stop = min(start + PIECE_BYTES, sizes[name])
            donor = min(holders[name], key=load.__getitem__)
            shares[donor].append(Piece(*name, start, stop))
            load[donor] += stop - start
    return shares


def _in_batches(messages: Iterable[Message]) -> Iterator[list[Message]]:
    batch: list[Message] = []
    size = 0
    for message in messages:
        if size + len(message.buffer) > BATCH_BYTES or len(batch) == _BATCH_PIECES:
            yield batch
            batch = []
            size = 0
        batch.append(message)
        size += len(message.buffer)
    if batch:
        yield batch
