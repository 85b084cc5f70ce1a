"""Loading state takes a number of operations that grows no faster than the number of tensors."""

import sys

import pytest
import torch
from torch import nn

from rankguard.state.format.tree import pack, unpack
from rankguard.worker.frameworks.torch.state.objects import TorchObjects
from rankguard.worker.frameworks.torch.state.optimizers import loading_in_place


def trained(layers, groups):
    model = nn.ModuleList(nn.Linear(1, 1) for _ in range(layers))
    by_layer = [{"params": layer.parameters(), "lr": torch.tensor(0.1)} for layer in model]
    optimizer = torch.optim.AdamW(by_layer if groups else model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def lines_run(function):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def lines_of_a_repair(layers, groups):
    items = trained(layers, groups)
    objects = TorchObjects(torch.device("cpu"))

    def repair():
        for key, value in items.items():
            objects.adopt(key, value, None)
        objects.save(local_state := {})
        for value in items.values():
            packed = pack(objects.read(value), objects)
            packed.digests()
            objects.write(value, packed)
        objects.load(local_state)
        objects.save({})

    try:
        return lines_run(repair)
    finally:
        objects.unhook()


@pytest.mark.parametrize("groups", [False, True])
def test_ten_times_the_tensors_take_ten_times_the_lines(groups):
    assert lines_of_a_repair(200, groups) < 10.1 * lines_of_a_repair(20, groups)


def test_an_optimizer_does_not_search_its_parameters_for_each_tensor():
    """Such a search runs no lines of Python, so the numbers count their own comparisons."""
    comparisons = []

    class Number(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return int(self) == int(other)

    optimizer = trained(50, groups=False)["optimizer"]
    objects = TorchObjects(torch.device("cpu"))
    objects.unhook()
    state = unpack(pack(optimizer.state_dict(), objects), objects)
    state["param_groups"][0]["params"] = list(map(Number, range(100)))
    with loading_in_place(optimizer, keeps_tensors=False):
        optimizer.load_state_dict(state)
    assert len(optimizer.state) == 100
    assert 0 < len(comparisons) <= 3 * 100


def test_asking_who_holds_each_layer_does_not_go_through_the_whole_model_each_time(world):
    def lines_for(layers):
        objects = TorchObjects(torch.device("cpu"))
        model = nn.parallel.DistributedDataParallel(trained(layers, groups=False)["model"])
        objects.unhook()
        assert objects.holders(model) == ()
        return lines_run(lambda: list(map(objects.holders, model.module)))

    assert lines_for(200) < 10.1 * lines_for(20)
