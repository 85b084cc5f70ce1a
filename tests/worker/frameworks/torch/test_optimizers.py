"""Optimizers, schedules and DDP wrappers go from one attempt's objects into the next one's, all in this process."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW, Optimizer
from torch.optim import lr_scheduler as schedules

from rankguard import UsageError
from rankguard.state.format.local_state import FOUND, SAVED_RANKS, for_another_size
from rankguard.state.format.tree import pack, unpack
from rankguard.worker.frameworks.torch.state.objects import TorchObjects


class Attempt:
    """Calls TorchObjects as a worker does."""

    def __init__(self):
        self.objects = TorchObjects(torch.device("cpu"))
        self.items = {}

    def protect(self, **items):
        self.items |= items
        for key, value in items.items():
            self.objects.adopt(key, value, None)
        return self

    def start(self):
        self.objects.note_loop_start(0)
        return self

    def local_state(self):
        self.objects.before_save()
        self.objects.save(local_state := {})
        return local_state

    def shared(self):
        items = {key: pack(self.objects.read(value), self.objects) for key, value in self.items.items()}
        for packed in items.values():
            packed.detach()
        return items

    def state(self):
        return self.shared(), self.local_state()

    def checkpoint(self):
        return self.shared(), for_another_size(self.local_state() | {SAVED_RANKS: b"2"})

    def resume(self, shared, local_state, on_load=lambda: None):
        for key, packed in shared.items():
            self.objects.write(self.items[key], packed)
        self.objects.load(local_state)
        self.objects.resume(in_place=False)
        self.objects.finish_resuming(with_peers=True)
        self.objects.load(local_state)
        assert digests(self.shared()) == digests(shared)
        on_load()
        self.local_state()
        return self

    def train(self, steps=2):
        for _ in range(steps):
            self.items["model"](torch.ones(2, 4)).square().sum().backward()
            self.items["optimizer"].step()
            self.items["model"].zero_grad()
            if schedule := self.items.get("schedule"):
                schedule.step()
        return self

    @property
    def groups(self):
        return self.items["optimizer"].param_groups

    def log(self):
        return list(self.objects.warnings())


@pytest.fixture
def attempt():
    attempts = []

    def begin():
        if attempts:
            attempts[-1].objects.unhook()
        attempts.append(Attempt())
        return attempts[-1]

    yield begin
    attempts[-1].objects.unhook()


@pytest.fixture
def set_up(attempt):
    """The optimizer has only the last layer."""

    def build(make=AdamW, schedule=None, **options):
        new = attempt()
        model = net()
        optimizer = make(model[2].parameters(), **options)
        new.protect(optimizer=optimizer, model=model)
        return new.protect(schedule=schedule(optimizer)) if schedule else new

    return build


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def digests(shared):
    return {key: packed.digests() for key, packed in shared.items()}


def assert_train_alike(one, other):
    first, second = (attempt.train().shared() for attempt in (one, other))
    assert [packed.skeleton for packed in first.values()] == [packed.skeleton for packed in second.values()]
    assert digests(first) == digests(second)


class Clipping:
    def __init__(self, parameters, **options):
        self.inner = AdamW(parameters, **options)
        self.param_groups = self.inner.param_groups
        self.step = self.inner.step

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


class Lookahead(Clipping, Optimizer):
    """As published ones do, it skips Optimizer.__init__, and takes the inner groups anew after a load."""

    state = None

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.param_groups = self.inner.param_groups


KINDS = [AdamW, Clipping, Lookahead]


@pytest.mark.parametrize("make", KINDS)
def test_state_goes_into_the_objects_that_are_there(set_up, make):
    old = set_up(make, lr=torch.tensor(0.5)).start().train()
    old.groups[0]["lr"].fill_(0.25)
    new = set_up(make, lr=torch.tensor(0.5)).start().train(1)
    inner = getattr(new.items["optimizer"], "inner", new.items["optimizer"])

    def objects():
        group = inner.param_groups[0]
        return [new.groups, inner.param_groups, group, group["lr"], inner.state, *inner.state.values(), inner.defaults]

    before = objects()
    new.resume(*old.state())
    assert list(map(id, objects())) == list(map(id, before))
    assert new.groups[0]["lr"] == 0.25
    assert_train_alike(old, new)


def unfreeze(attempt, function=None, layer=0):
    optimizer = getattr(attempt.items["optimizer"], "inner", attempt.items["optimizer"])
    parameters = attempt.items["model"][layer].parameters()
    optimizer.add_param_group({"params": parameters, "lr": 0.02, "initial_lr": 0.02})
    if schedule := attempt.items.get("schedule"):
        schedule.base_lrs.append(0.02)
        schedule.lr_lambdas.append(function or schedule.lr_lambdas[0])


def decaying(optimizer):
    return schedules.LambdaLR(optimizer, lambda step: 0.9**step)


def zero(parameters):
    return ZeroRedundancyOptimizer(list(parameters), AdamW, lr=0.1)


@pytest.mark.parametrize("careful", [False, True])
@pytest.mark.parametrize("make", [*KINDS, zero])
def test_groups_that_were_added_or_extended_come_back(world, set_up, make, careful):
    old = set_up(make).start().train()
    unfreeze(old)
    if make is not zero:
        old.groups[0]["params"].append(old.items["model"][1].bias)
    new = set_up(make)
    if careful:
        unfreeze(new)
    new.start().resume(*old.train().checkpoint())
    assert_train_alike(old, new)
    assert old.log() == new.log() == []


@pytest.mark.parametrize("function", [None, lambda step: 1 / (1 + step)])
def test_a_schedule_gets_its_function_for_an_added_group(set_up, function):
    old = set_up(schedule=decaying).start().train()
    unfreeze(old, function)
    assert_train_alike(set_up(schedule=decaying).start().resume(*old.train().state()), old)


def test_only_the_later_of_two_groups_is_added_again(set_up):
    def slowly(step):
        return 0.99**step

    old = set_up(schedule=decaying).start()
    unfreeze(old)
    unfreeze(old, slowly, layer=1)
    new = set_up(schedule=decaying).start()
    unfreeze(new, slowly, layer=1)
    assert_train_alike(new.resume(*old.train().state()), old)


def test_what_a_group_cannot_get_back_is_told_at_once(set_up):
    old = set_up(schedule=decaying).start()
    unfreeze(old, lambda step: len(old.groups))
    state = old.state()
    assert ["the function that the schedule was given for group 1" in line for line in old.log()] == [True]
    with pytest.raises(UsageError, match="reads no local variable"):
        set_up(schedule=decaying).start().resume(*state)
    old = set_up().start()
    old.items["optimizer"].add_param_group({"params": nn.Parameter(torch.ones(1))})
    state = old.state()
    assert ["in no protected model" in line for line in old.log()] == [True]
    with pytest.raises(UsageError, match="group 1 of 'optimizer' was given a parameter"):
        set_up().start().resume(*state)


def test_another_set_up_of_groups_does_not_load(set_up):
    state = set_up().start().state()
    new = set_up()
    unfreeze(new)
    with pytest.raises(ValueError, match="different number of parameter groups"):
        new.start().resume(*state)


@pytest.mark.parametrize("settings", [{"schedule": decaying}, {"make": zero}, {"lr": torch.tensor(0.5)}])
def test_groups_and_options_go_back_to_the_top_of_the_step(world, set_up, settings):
    def begin_step(attempt):
        attempt.groups[0]["lr"] *= np.float64(0.9)
        attempt.groups[0]["betas"] = (0.5, attempt.groups[0]["betas"][1] ** 2)
        attempt.groups[0]["steps"] = attempt.groups[0].get("steps", 0) + 1
        unfreeze(attempt)

    def build():
        return set_up(**{name: value.clone() if name == "lr" else value for name, value in settings.items()}).start()

    old = build().train()
    at_top = old.local_state()
    begin_step(old)
    new = build().resume(old.shared(), at_top)
    begin_step(new)
    assert_train_alike(old, new)


def test_an_optimizer_from_outside_the_function_meets_the_set_up_as_at_first(attempt, set_up):
    old = set_up(lr=0.1).start()
    checkpoint = old.checkpoint()
    old.groups[0]["lr"] = 0.3
    unfreeze(old)
    new = attempt().protect(**old.train().items).start()
    assert len(new.groups) == 1
    assert (new.resume(*checkpoint).groups[0]["lr"], new.log()) == (0.1, [])


def test_unchanged_options_are_not_encoded_again(set_up):
    attempt = set_up().start()
    first = attempt.local_state()["modes/options of optimizer"]
    assert attempt.train().local_state()["modes/options of optimizer"] is first


def test_an_option_that_the_set_up_changes_holds_from_then_on(set_up):
    first = set_up(lr=0.1).start().train()
    first.groups[0]["weight_decay"] = 0.5
    second = set_up(lr=0.02, betas=(0.5, 0.9)).start().resume(*first.checkpoint())
    assert [second.groups[0][name] for name in ("lr", "betas", "weight_decay")] == [0.02, (0.5, 0.9), 0.5]
    assert second.log()[0].startswith("the set-up gives lr of group 0 of 'optimizer' as 0.02, and gave 0.1 when")
    second.groups[0]["lr"] = 0.01
    recovered = set_up(lr=0.7).start().resume(*second.state())
    third = set_up(lr=0.02, betas=(0.5, 0.9)).start().resume(*recovered.checkpoint())
    assert (third.groups[0]["lr"], recovered.log(), third.log()) == (0.01, [], [])


def test_lines_between_loops_are_no_edit(set_up):
    old = set_up(lr=0.1).start()
    old.groups[0]["lr"] = 0.03
    new = set_up(lr=0.1).start()
    new.groups[0]["lr"] = 0.05
    new.objects.note_loop_start(1)
    assert (new.resume(*old.checkpoint()).groups[0]["lr"], new.log()) == (0.03, [])


@pytest.mark.parametrize(("rate", "expected"), [(0.1, 0.03), (0.2, 0.2)])
def test_an_outer_loops_first_iteration_need_not_run_for_an_edit_to_show(set_up, rate, expected):
    old = set_up(lr=0.1)
    old.groups[0]["lr"] = 0.01  # that iteration warms up
    old.start().groups[0]["lr"] = 0.03
    new = set_up(lr=rate)
    new.objects.note_loop_start(None)
    new.groups[0]["lr"] = 0.05
    new.objects.note_loop_start(2)
    assert new.resume(*old.checkpoint()).groups[0]["lr"] == expected


def test_trained_state_is_no_option(set_up):
    old = set_up()
    old.groups[0]["estimate"] = 1
    old.start().train().groups[0]["estimate"] = 7
    new = set_up(amsgrad=True)
    new.groups[0]["estimate"] = 2
    new.start().resume(*old.checkpoint())
    assert ["amsgrad" in line and "old value stays" in line for line in new.log()] == [True]
    assert_train_alike(old, new)


def stepping(optimizer):
    return schedules.StepLR(optimizer, 1, 0.5)


def one_cycle(optimizer, top=0.5):
    return schedules.OneCycleLR(optimizer, top, total_steps=20)


def warming_up(optimizer):
    return schedules.SequentialLR(optimizer, [schedules.LinearLR(optimizer), stepping(optimizer)], [5])


@pytest.mark.parametrize("schedule", [stepping, decaying, schedules.ReduceLROnPlateau])
def test_a_change_of_what_a_schedule_owns_is_refused(set_up, schedule):
    old = set_up(schedule=schedule, lr=0.1).start()
    del old.items["schedule"]
    new = set_up(lr=0.2)
    unnamed = schedule(new.items["optimizer"])
    with pytest.raises(UsageError, match=f"as 0.2, and gave 0.1 .*{type(unnamed).__name__}.* owns .* on_load"):
        new.start().resume(*old.checkpoint())


def test_a_cycle_owns_its_rates_and_momentum_and_nothing_else(set_up):
    old = set_up(schedule=one_cycle).start().train()
    with pytest.raises(UsageError, match=r'group\["max_lr"\]'):
        set_up(schedule=lambda optimizer: one_cycle(optimizer, 0.3)).start().resume(*old.checkpoint())
    new = set_up(schedule=one_cycle, betas=(0.1, 0.7)).start().resume(*old.checkpoint())
    assert new.groups[0]["betas"] == (old.groups[0]["betas"][0], 0.7)


def test_a_rate_that_follows_from_the_resumed_step_is_no_edit(set_up):
    old = set_up(schedule=stepping, lr=0.1).start().train()
    new = set_up(schedule=stepping, lr=0.1 * 0.5**2).start().resume(*old.checkpoint())
    assert_train_alike(old, new)
    old = set_up(schedule=decaying).start().train()
    shifted = set_up(schedule=lambda optimizer: schedules.LambdaLR(optimizer, lambda step: 0.9 ** (step + 1)))
    shifted.start().resume(*old.checkpoint())
    assert (shifted.groups[0]["lr"], new.log(), shifted.log()) == (old.groups[0]["lr"], [], [])


@pytest.mark.parametrize(
    ("schedule", "steps", "holds"),
    [(None, 2, True), (stepping, 2, True), (warming_up, 6, True), (warming_up, 2, False), (decaying, 2, False)],
)
def test_a_rate_from_on_load_holds_unless_a_schedule_overwrites_it(set_up, schedule, steps, holds):
    checkpoint = set_up(schedule=schedule).start().train(steps).checkpoint()
    new = set_up(schedule=schedule).start()
    if holds:
        new.resume(*checkpoint, on_load=lambda: new.groups[0].update(lr=0.25))
        assert new.train(1).groups[0]["lr"] == (0.125 if schedule else 0.25)
        assert [line.startswith("on_load sets lr of group 0 of 'optimizer' to 0.25") for line in new.log()] == [True]
    else:
        with pytest.raises(UsageError, match=r"on_load sets lr .* base_lrs"):
            new.resume(*checkpoint, on_load=lambda: new.groups[0].update(lr=0.25))


@pytest.mark.parametrize("schedule", [decaying, one_cycle])
def test_the_refusals_cure_works(set_up, schedule):
    def halve():
        new.groups[0].update({name: rate / 2 for name, rate in new.groups[0].items() if name.endswith("lr")})
        new.items["schedule"].base_lrs[0] /= 2

    old = set_up(schedule=schedule).start().train()
    new = set_up(schedule=schedule).start()
    new.resume(*old.checkpoint(), on_load=halve)
    later = set_up(schedule=schedule).start().resume(*new.checkpoint())
    assert later.train().groups[0]["lr"] == old.train().groups[0]["lr"] / 2


def test_only_what_an_object_saves_is_covered(attempt):
    model = net()
    wrapper = Clipping(model.parameters())
    wrapper.unsaved = SGD(model.parameters())
    objects = attempt().protect(model=model, optimizer=wrapper).objects
    covered = set(map(id, objects.covered()))
    inner = wrapper.inner
    kept = [inner, inner.state, inner.param_groups, *inner.param_groups, *model.parameters(), *model.buffers()]
    assert covered >= set(map(id, kept))
    assert id(wrapper.unsaved) not in covered
    assert (objects.watches(model[1]), objects.watches(net())) == (True, False)
    before = objects.version(wrapper)
    wrapper.step()
    assert objects.version(wrapper) != before


def test_modes_flags_gradients_and_buffers_do_not_go_by_the_order_of_discovery(world, attempt):
    def find(names):
        new = attempt()
        models = {"one": net(), "two": net()}
        DistributedDataParallel(models["two"])
        loose = torch.ones(1, requires_grad=True)
        for name in names:
            new.protect(**{FOUND + name: models[name]}).objects.before_save()
        new.objects.watch_gradients("loose", [loose])
        return new, models, loose

    old, models, loose = find(["one", "two"])
    models["one"].eval().requires_grad_(False)
    models["two"][1].running_mean.resize_(2).fill_(3)
    for parameter in (loose, models["two"][0].bias):
        parameter.grad = torch.full_like(parameter, 5)
    old.objects.note_step(updated=False)
    new, models, loose = find(["two", "one"])
    mean = models["two"][1].running_mean
    new.resume(*old.state())
    assert [(model.training, model[0].bias.requires_grad) for model in models.values()] == [
        (False, False),
        (True, True),
    ]
    assert (mean.tolist(), loose.grad.tolist(), models["two"][0].bias.grad.tolist()) == ([3, 3], [5], [5] * 4)
    assert models["one"][0].bias.grad is None


def test_the_first_releases_entries_skip_what_was_found(attempt):
    found = net()
    named = net()
    gradient = torch.ones(4)
    objects = attempt().protect(**{FOUND + "other": found, "model": named}).objects
    entries = {"modes/modules": bytes(4), "follows/parameters": b"\0\3", "gradient 1": objects.to_entry(gradient)}
    objects.load(entries)
    assert (found.training, found[0].weight.requires_grad, found[0].bias.grad) == (True, True, None)
    assert (named.training, named[0].weight.requires_grad, named[0].bias.grad.tolist()) == (False, False, [1] * 4)


def buckets(ddp):
    return [[p.shape for p in bucket.parameters()] for bucket in ddp.reducer._get_zeros_like_grad_buckets()]


@pytest.mark.parametrize("static_graph", [False, True])
def test_teaching_a_wrapper_its_buckets_runs_no_hook(world, attempt, static_graph):
    def wrap():
        new = attempt()
        ddp = DistributedDataParallel(net(), bucket_cap_mb=0.00003, static_graph=static_graph)
        ddp.register_comm_hook(state := PowerSGDState(None, start_powerSGD_iter=9), powerSGD_hook)
        return new.protect(model=ddp, optimizer=SGD(ddp.parameters())).start(), state

    old, old_state = wrap()
    for _ in range(3):
        old.local_state()
        old.train(1)
    new, new_state = wrap()
    new.resume(*old.state())
    assert new.objects.hook_states() == {"wrapper 0 module hook": new_state}
    assert (old_state.iter, new_state.iter) == (3, 0)
    assert buckets(new.items["model"]) == buckets(old.items["model"])
    new.train(1)
    assert new_state.iter == 1


def test_a_model_that_is_wrapped_again_as_its_layers_are_unfrozen(world, attempt):
    def run(stages, train):
        new = attempt()
        model = net().requires_grad_(False)
        new.protect(model=model).start()
        for first in stages:
            model[first:].requires_grad_()
            ddp = DistributedDataParallel(model, bucket_cap_mb=0.00003)
            for _ in range(2 if train else 0):
                new.local_state()
                ddp(torch.ones(2, 4)).sum().backward()
        return new, ddp

    old, old_ddp = run([2, 1, 0], train=True)
    state = old.state()
    new, new_ddp = run([2, 0], train=False)
    new.resume(*state)
    assert buckets(new_ddp) == buckets(old_ddp)
    new.objects.close()
    assert [layer.bias.requires_grad for layer in new_ddp.module] == [False, False, True]
    with pytest.raises(UsageError, match="gradients of 2 parameters, and the one in the saved state 6"):
        run([2], train=False)[0].resume(*state)


def test_a_saved_state_with_added_groups_is_resharded(set_up):
    old = set_up().start()
    unfreeze(old)
    whole = unpack(old.train().shared()["optimizer"], old.objects)
    new = set_up().start()
    assert sorted(new.objects.reshard(new.items["optimizer"], whole, {})["state"]) == [0, 1, 2, 3]
