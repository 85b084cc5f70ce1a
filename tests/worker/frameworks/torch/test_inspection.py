"""What steps do to modules and tensors that the script has not named comes back in a fresh set-up."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn
from watching import Watched

from rankguard.worker.frameworks.torch.adapter import TorchAdapter
from rankguard.worker.frameworks.torch.state.objects import TorchObjects


class OnCpu(TorchAdapter):
    def enter(self):
        return TorchObjects(torch.device("cpu"))


@pytest.fixture
def watch():
    attempts = []

    def start(set_up, saved=None, mutated=()):
        torch.manual_seed(0)
        attempts.append(Watched(set_up(), saved, mutated, OnCpu("gloo")))
        assert not (saved and attempts[-1].restorer.failures)
        return attempts[-1]

    yield start
    for attempt in reversed(attempts):
        attempt.context.iterators.close()
        attempt.objects.close()


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, module, inputs, output):
        return output * self.factor


@pytest.mark.parametrize("make", [lambda: nn.LSTM(3, 3), lambda: nn.utils.spectral_norm(nn.Linear(3, 3))])
def test_a_copy_that_a_step_makes_goes_on_working(watch, make):
    def set_up():
        return {"model": make(), "best": None}

    def output(model):
        with torch.no_grad():
            next(model.parameters()).add_(1)
            return model(torch.ones(1, 3))[0]

    watched = watch(set_up)
    watched.values["best"] = copy.deepcopy(watched.values["model"])
    restored = watch(set_up, watched.capture())

    assert torch.equal(output(restored.values["best"]), output(watched.values["best"]))


def test_hooks_that_a_step_adds_or_removes(watch):
    def set_up():
        model = nn.Sequential(nn.Identity(), nn.Identity())
        return {"model": model, "handle": model[0].register_forward_hook(Scale(2))}

    watched = watch(set_up)
    watched.values["handle"].remove()
    watched.values["model"][1].register_forward_hook(Scale(3))

    assert watch(set_up, watched.capture()).values["model"](1) == 3


def test_a_handle_that_a_step_makes_is_a_problem(watch):
    watched = watch(lambda: {"model": nn.Identity(), "handle": None})
    watched.values["handle"] = watched.values["model"].register_forward_hook(Scale(2))
    watched.capture()

    assert [problem.place.path for problem in watched.context.problems] == ["handle"]


def test_state_by_parameter_that_is_made_lazily_and_a_parameter_that_is_frozen(watch):
    def set_up():
        return {"model": nn.Linear(2, 2), "slow": defaultdict(dict)}

    watched = watch(set_up)
    for index, parameter in enumerate(watched.values["model"].parameters()):
        watched.values["slow"][parameter]["steps"] = index
    watched.values["model"].bias.requires_grad_(False)
    model, slow = watch(set_up, watched.capture()).values.values()

    assert [slow[parameter] for parameter in model.parameters()] == [{"steps": 0}, {"steps": 1}]
    assert (model.weight.requires_grad, model.bias.requires_grad) == (True, False)


@pytest.mark.parametrize("mutated", [[], ["bank", "data"]])
def test_a_write_through_data_is_seen_at_once_if_the_code_shows_it_and_else_by_a_recheck(watch, mutated):
    def set_up():
        return {"bank": torch.zeros(1000, 8)}

    watched = watch(set_up, mutated=mutated)
    watched.values["bank"].data[3] = 1
    if not mutated:
        watched.tree.recheck()
    watched.capture()
    watched.values["bank"].data[4] = 1

    assert watch(set_up, watched.capture()).values["bank"].sum() == 16


def test_a_compiled_module_goes_by_the_one_that_it_wraps(watch):
    def set_up():
        return {"model": torch.compile(nn.Dropout(0.5), backend="eager")}

    watched = watch(set_up)
    watched.values["model"].eval().p = 0.1
    model = watch(set_up, watched.capture()).values["model"]

    assert (model.training, model.p) == (False, 0.1)


def test_a_counter_in_the_scripts_own_optimizer(watch):
    class Counting(torch.optim.SGD):
        steps = 0

    def set_up():
        return {"optimizer": Counting(nn.Linear(1, 1).parameters(), 0.1)}

    watched = watch(set_up)
    watched.values["optimizer"].steps += 1

    assert watch(set_up, watched.capture()).values["optimizer"].steps == 1
