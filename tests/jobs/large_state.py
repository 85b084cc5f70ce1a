"""A model whose tensors are large enough to be received in place, with faults inside the transfer and the load.

It traces the large buffers that each rank sends, hashes and copies, from a fault until the end of the repair.
"""

import contextlib
import sys
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "helpers"))

import faults
import numpy as np
import torch
from stand_in_device import StandInDevice
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankguard
from rankguard.state.format import hashing, tree
from rankguard.state.format.device_buffer import address_of
from rankguard.worker.comm.peers import PeerConnection
from rankguard.worker.frameworks.torch.state import staging
from rankguard.worker.protected import restore
from rankguard.worker.recovery import transfers

OPTIONS = sys.argv[1:]
WIDTH = 192
STEPS = 8
received_at = set()  # addresses


def watch():
    send = PeerConnection.send
    receive = PeerConnection.receive
    detach = tree.Packed.detach
    hash_of = tree.hash_of

    def watched_send(connection, buffers):
        faults.at("sending")
        for buffer in buffers:
            is_large = len(buffer) > tree.SMALL_BYTES
            if len(buffer) > 8 and faults.due("send large" if is_large else "send small"):
                buffer = buffer ^ (np.arange(len(buffer)) == 5).astype(np.uint8)
            send(connection, [buffer])
            if is_large:
                faults.trace("sent")
                faults.at("sent")

    def watched_receive(connection, buffers):
        receive(connection, buffers)
        if len(buffers[0]) > tree.SMALL_BYTES:
            received_at.add(address_of(buffers[0]))
            faults.at("received")

    def watched_detach(packed):
        before = list(packed.buffers)
        detach(packed)
        for index in packed.large():
            if packed.buffers[index] is not before[index] and is_watched():
                faults.trace("copied")

    def watched_hash(buffer, of_device=False):
        is_of_set_up = any(frame.filename.endswith("setup_collectives.py") for frame in traceback.extract_stack())
        if len(buffer) > tree.SMALL_BYTES and is_watched() and not is_of_set_up:
            faults.trace("hashed")
        return hash_of(buffer, of_device)

    PeerConnection.send = watched_send
    PeerConnection.receive = watched_receive
    tree.Packed.detach = watched_detach
    for module in (hashing, restore, transfers):
        module.hash_of = watched_hash


def treat_host_as_device():
    fetch = staging.DeviceBytes.fetch

    def watched_fetch(buffer):
        if len(buffer) > tree.SMALL_BYTES and is_watched():
            faults.trace("fetched")
        return fetch(buffer)

    StandInDevice().__enter__()
    staging.DeviceBytes.fetch = watched_fetch


def is_watched():
    return (faults.OUT / "injected_0").exists() and not (faults.OUT / "resumed").exists()


class Faults(rankguard.Callback):
    def on_stop(self, incident):
        if (faults.OUT / "injected_1").exists():
            faults.at("on_stop again")

    def on_repair(self, incident):
        faults.at("on_repair")


def build():
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    layers[:2].requires_grad_(False)
    if "other_frozen" in OPTIONS and (faults.OUT / "injected_0").exists():
        layers[0].weight.data[0, 0] += 1
    return layers


@rankguard.resilient(callbacks=[Faults()])
def train(job):
    layers = build()
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(layers[2:].parameters())
    job.protect(model=model, optimizer=optimizer)
    job.ignore("received_at")
    faults.weights_to_corrupt[:] = [layers[0].weight]
    try:
        for step in job.steps(STEPS):
            with job.attempt() if "block" in OPTIONS else contextlib.nullcontext():
                if received_at:
                    moments = [moment for state in optimizer.state.values() for moment in state.values()]
                    kept = received_at & {tensor.data_ptr() for tensor in [*layers.parameters(), *moments]}
                    faults.trace("received", buffers=len(received_at), kept=len(kept))
                    received_at.clear()
                if job.generation:
                    (faults.OUT / "resumed").touch()
                faults.at("top", step)
                inputs = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step * 10 + job.rank))
                model(inputs).square().mean().backward()
                with job.update():
                    optimizer.step()
                    optimizer.zero_grad()
                    if ("hidden_write" in OPTIONS and step == 5) or faults.due("hidden write", step):
                        layers[0].weight.data[0, 100] += 1  # between two of the places that are sampled
    except BaseException:
        if "spoils" in OPTIONS and received_at:
            layers[2].weight.data.zero_()
        raise
    return {"model": model, "optimizer": optimizer}


watch()
if "device" in OPTIONS:
    treat_host_as_device()
faults.save_result("large", train())
