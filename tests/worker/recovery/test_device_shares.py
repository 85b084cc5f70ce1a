"""Which donor sends which bytes, and where the receiver puts them."""

import contextlib
from types import SimpleNamespace

import torch
from stand_in_device import StandInDevice
from torch import nn

from rankguard.state.format.device_buffer import address_of
from rankguard.worker.frameworks.torch.device_link import NcclLink
from rankguard.worker.frameworks.torch.state.objects import TorchObjects
from rankguard.worker.protected.item import Item
from rankguard.worker.recovery.destinations import Destinations
from rankguard.worker.recovery.device_transfers import PIECE_BYTES, share_out

CPU = torch.device("cpu")
WIDTH = 256
MATRIX_BYTES = WIDTH * WIDTH * 4


def test_donors_share_one_large_buffer_with_no_gap():
    size = 7 * PIECE_BYTES + 5
    shares = share_out({("model", 0): size}, {donor: {("model", 0)} for donor in range(4)})
    assert [len(pieces) for pieces in shares.values()] == [2] * 4
    starts, stops = zip(*sorted(piece[2:] for pieces in shares.values() for piece in pieces), strict=True)
    assert (*starts, size) == (0, *stops)


def test_a_donor_sends_only_what_it_has_offered_and_the_others_take_the_rest():
    sizes = {("model", 0): 10, ("model", 1): 10, ("shard", 0): 20}
    shares = share_out(sizes, {0: set(sizes), 1: {("model", 0), ("model", 1)}, 2: set()})
    assert [[piece.key for piece in shares[donor]] for donor in range(3)] == [["shard"], ["model"] * 2, []]


def destinations_for(own, donors, free_bytes):
    """Of a rank that has these items, and lacks all large buffers of the donor's."""
    with StandInDevice(capacity=free_bytes), contextlib.closing(TorchObjects(CPU)) as objects:
        items = {key: Item(key, value, False, None) for key, value in own.items()}
        sent = {key: Item(key, value, False, None).read(objects) for key, value in donors.items()}
        lacking = {key: {index: len(packed.buffers[index]) for index in packed.large()} for key, packed in sent.items()}
        for packed in sent.values():
            packed.note_hashes()
            packed.buffers = [buffer[:0] for buffer in packed.buffers]
        link = NcclLink(CPU, lambda: None)
        return Destinations(link, SimpleNamespace(items=items, objects=objects), SimpleNamespace(items=sent), lacking)


def items(steps):
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for _ in range(steps):
        model(torch.ones(WIDTH)).sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer, "best": torch.rand(WIDTH, WIDTH)}


def test_a_full_device_takes_weights_and_moments_and_leaves_what_a_load_would_copy_to_the_host():
    own = items(steps=0)
    full = destinations_for(own, items(steps=1), free_bytes=2 * MATRIX_BYTES - 1).to_fill
    assert sorted(full) == [("model", 0), ("optimizer", 0)]
    assert address_of(full["model", 0]) == own["model"].weight.data_ptr()
    assert ("best", 0) in destinations_for(own, items(steps=1), free_bytes=2 * MATRIX_BYTES).to_fill


def test_a_weight_that_two_items_have_is_sent_once():
    own, donors = ({"model": model, "outer": nn.Sequential(model)} for model in (items(0)["model"], items(0)["model"]))
    destinations = destinations_for(own, donors, free_bytes=0)
    assert (len(destinations.chosen), len(destinations.to_fill)) == (2, 1)


def test_one_tensor_does_not_receive_two_different_weights():
    model = items(0)["model"]
    donors = {"model": items(0)["model"], "other": items(0)["model"]}
    destinations = destinations_for({"model": model, "other": model}, donors, free_bytes=1 << 30)
    assert len(set(map(address_of, destinations.to_fill.values()))) == 2
