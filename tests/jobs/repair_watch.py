"""Traces which way the bytes of a repair take, and has points for faults in the middle of it. A job calls `start`."""

import itertools
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "helpers"))

import faults
import torch
import torch.distributed as dist
from stand_in_device import StandInDevice

from rankguard.state.format.tree import SMALL_BYTES
from rankguard.worker.comm.peers import PeerConnection
from rankguard.worker.recovery import device_transfers

PIECE_BYTES = 48 << 10  # so that a small model's tensors are split, and take several batches
RECOVERY = ("recovery_loop.py:_clean", "generation.py:", "transfers.py:", "repair.py:")


class WatchedDevice(StandInDevice):
    def _count_copy(self, source, pinned=False):
        super()._count_copy(source, pinned)
        size, _, callers = self.take_counts().copies[-1]
        if size > SMALL_BYTES and any(place in callers for place in RECOVERY):
            faults.trace("copied to the host", size=size, callers=callers)


def fail(*args, **kwargs):
    raise faults.ERRORS["communication"]()


def start(device_bytes=1 << 40):
    exchange = dist.batch_isend_irecv
    receive = PeerConnection.receive
    numbers = itertools.count(1)

    def watched_exchange(operations):
        number = next(numbers)
        faults.at("batch", number)
        if faults.due("garble", number):
            operations[0].tensor = operations[0].tensor ^ 1
        for sends in (True, False):
            if own := [operation for operation in operations if (operation.op is dist.isend) == sends]:
                peers = sorted({operation.group_peer for operation in own})
                size = sum(operation.tensor.nbytes for operation in own)
                addresses = [operation.tensor.data_ptr() for operation in own]
                faults.trace("sent" if sends else "received", peers=peers, size=size, addresses=addresses)
        if faults.due("inside batch", number):
            operations[-1].op = fail
        return exchange(operations)

    def watched_receive(connection, buffers):
        for buffer in buffers:
            if len(buffer) > SMALL_BYTES:
                faults.trace("received through the host", size=len(buffer))
        receive(connection, buffers)

    if not torch.cuda.is_available():
        WatchedDevice(device_bytes).__enter__()
    device_transfers.PIECE_BYTES = PIECE_BYTES
    device_transfers.BATCH_BYTES = 2 * PIECE_BYTES
    dist.batch_isend_irecv = watched_exchange
    PeerConnection.receive = watched_receive
